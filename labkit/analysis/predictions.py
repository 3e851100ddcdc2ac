"""What a language model predicts for a text, beside what its original predicts."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Predictions:
    perplexity: float  # of the text: exp of the mean negative log-probability of each next token
    kl_by_token: Tensor  # [T], KL(original ‖ this) in nats
    top1_agreement: float  # the share of tokens after which both find the same one likeliest

    @property
    def kl(self) -> float:
        return self.kl_by_token.mean().item()


def compare_predictions(logits: Tensor, original: Tensor, input_ids: Tensor) -> Predictions:
    """Logits [T, vocabulary] for input_ids [T]."""
    # In float64, because an 8-bit format's KL is a small difference of large sums.
    got, want = logits.cpu().double().log_softmax(1), original.cpu().double().log_softmax(1)
    next_tokens = got[:-1].gather(1, input_ids[1:, None].cpu())
    return Predictions(
        perplexity=(-next_tokens.mean()).exp().item(),
        kl_by_token=(want.exp() * (want - got)).sum(1),
        top1_agreement=(got.argmax(1) == want.argmax(1)).double().mean().item(),
    )
