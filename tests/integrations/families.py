"""Each of transformers' MoE families through each integration, against transformers' own eager code.

    python -m tests.integrations.families [--seed N] [FAMILY ...]

prints what is not right, and exits 1 if anything is wrong. A refusal with its reason is not wrong.
"""

import argparse
import copy
import sys
import tempfile
from collections import Counter
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import save_file

import labkit
from labkit.checkpoints.loading import load_share
from labkit.integrations.capture import fisher_gradients, fisher_probes
from labkit.releases import compare_releases
from tests.checkpoints import zoo
from tests.integrations.tiny_models import save_tokenizer

TEXT = "Route,then,sum."  # without spaces, which some families' tokenizer classes drop
INPUT_IDS = torch.tensor([list(TEXT.encode())])
TOLERANCE = 1e-4  # relative L2
STEP = 0.01  # of a central difference
CHECKS = ("experts", "quantized_experts", "capture", "shards", "rescaled_release", "gradients")


class NotRun(Exception):
    """transformers itself cannot run the tiny model's attention."""


class Trial:
    """Each check gives a relative error, or raises."""

    def __init__(self, family, seed, folder, changes):
        torch.manual_seed(seed)
        self.settings = zoo.choose_settings(family, seed) | {"unpadded_vocab_size": zoo.VOCABULARY} | changes
        self.folder = Path(folder) / "original"
        with patch.object(zoo, "LARGEST_TENSOR", 2**23):  # attention must be whole too
            self.model, self.tensors = zoo.make_model(family, self.settings)
        self.blocks = zoo.find_blocks(self.model)
        self.model.save_pretrained(self.folder, state_dict=dict(self.tensors))
        save_tokenizer(self.folder)
        self.index = max(self.blocks)
        self.x = 4 * torch.randn(len(TEXT), self.settings["hidden_size"])
        hashed = any(name.endswith("tid2eid") for name in self.blocks[self.index][1].state_dict())
        self.input_ids = INPUT_IDS[0] if hashed else None

    def output(self, model, x=None):
        layer, block = zoo.find_blocks(model)[self.index]
        return zoo.expected_output(layer, block, self.x if x is None else x, self.input_ids)

    def error(self, got):
        return labkit.compare(got, self.output(self.model)).rel_l2

    def experts(self):
        model = copy.deepcopy(self.model)
        model.set_experts_implementation("labkit")
        return self.error(self.output(model))

    def quantized_experts(self):
        return self.error(self.output(labkit.quantize_experts(copy.deepcopy(self.model), "fp32")))

    def shards(self):
        """What `load_expert_parallel` sums."""
        shares = [load_share(self.folder, self.index, rank, 3, torch.device("cpu"), None) for rank in range(3)]
        return self.error(sum(share(self.x, self.input_ids) for share in shares))

    def capture(self):
        got, input_ids = labkit.capture(self.folder, TEXT, self.index)
        assert torch.equal(input_ids, INPUT_IDS[0])
        return labkit.compare(got, self.received[0]).median_row  # a tie in a router may send a token elsewhere

    @cached_property
    def received(self):
        """By the last block in the whole language model; and the name of the norm that gave it."""
        model = self.language_model()
        layer, block = zoo.find_blocks(torch.nn.ModuleDict({"model": model}))[self.index]
        seen, norms = [], {}
        for name, module in layer.named_modules():
            if "Norm" in type(module).__name__:
                module.register_forward_hook(lambda _, __, out, name=name: norms.update({name: out}))
        entrance = layer.pre_feedforward_layernorm if hasattr(layer, "router") else block
        entrance.register_forward_pre_hook(
            lambda _, given, named: seen.append((*given, *named.values())[0].clone()), with_kwargs=True
        )
        try:
            model(input_ids=INPUT_IDS, use_cache=False)
        except (RuntimeError, ValueError) as error:
            raise NotRun(repr(error)) from error
        x = seen[0].reshape(INPUT_IDS.shape[1], -1)
        same = (name for name, out in norms.items() if torch.is_tensor(out) and torch.equal(out.flatten(), x.flatten()))
        return x, next(same, None)

    def gradients(self):
        """What `plan` weighs the first MoE layer by. Scaling its `down` must move the logits as they say."""
        index = min(self.blocks)
        found = dict(fisher_gradients(self.folder, INPUT_IDS[0], 1, lambda _: None))[index][0]
        layer, x = labkit.load_moe(self.folder, index), labkit.capture(self.folder, TEXT, index)[0]
        model = copy.deepcopy(self.model, {id(self.stack): self.language_model()})
        modules = zoo.find_blocks(model)[index][0].named_modules()
        experts = next(each for name, each in modules if name.rpartition(".")[2] == "experts")
        down, routed = layer.down.dequantize(), len(experts.down_proj)  # Inkling's shared experts follow the routed
        odd = torch.arange(down.shape[2]) % 2  # only half of the columns, or a norm would undo it
        change = torch.cat([STEP * odd * down[:routed], 0 * down[routed:]])
        more, less = (layer.replace(down=down + each).reference(x, INPUT_IDS[0]) for each in (change, -change))
        terms = found * (more - less) / (2 * STEP)
        with torch.enable_grad():
            logits = model(input_ids=INPUT_IDS, use_cache=False).logits
            (want,) = torch.autograd.grad(logits, experts.down_proj, next(fisher_probes(logits.detach())))
        want = want * experts.down_proj
        want = (want.mT if getattr(experts, "is_transposed", True) else want) * odd
        return abs(terms.sum() - want.sum()) / terms.abs().sum()

    @property
    def stack(self):
        """The module that holds the decoder layers."""
        layer = self.blocks[self.index][0]
        return next(
            each for each in self.model.modules() if layer in getattr(each, "layers", getattr(each, "blocks", ()))
        )

    def language_model(self):
        """Anew, since the towers are not in the file and buffers such as RoPE's are on the meta device."""
        old = self.stack
        new = type(old)._from_config(old.config, experts_implementation="eager").eval()
        new.load_state_dict({name: each for name, each in old.state_dict().items() if not each.is_meta}, strict=False)
        return new

    def rescaled_release(self):
        """With other gains in the norm before the block, `compare` must see what transformers' own block then gives."""
        x, name = self.received
        model = copy.deepcopy(self.model)
        if name is not None:
            norms = [zoo.find_blocks(each)[self.index][0].get_submodule(name) for each in (self.model, model)]
            if getattr(norms[1], "weight", None) is not None:
                norms[1].weight.uniform_(0.5, 1.5)
            residual = torch.randn_like(self.x)
            x, changed = (norm(residual) for norm in norms)
        else:
            x = changed = self.x
        release, state = self.folder.with_name("release"), model.state_dict()
        model.save_pretrained(release, state_dict={key: state[key] for key in self.tensors})
        save_file({"x": x, "input_ids": INPUT_IDS[0]}, release.with_suffix(".safetensors"))
        result = compare_releases(self.folder, release, inputs=release.with_suffix(".safetensors"), layers=self.index)
        want = labkit.compare(self.output(model, changed), self.output(self.model, x)).rel_l2
        return abs(result.releases[0].layers[0].rel_l2 - want)


@torch.no_grad()
def judge(family, seed, checks=CHECKS, **changes):
    """Each check's verdict, with its reason."""
    verdicts = {}
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(family, seed, folder, changes)
        for check in checks:
            try:
                error = getattr(trial, check)()
                verdicts[check] = ("right", "") if error <= TOLERANCE else ("WRONG", f"off by {error:.1e}")
            except labkit.LabkitError as refusal:
                verdicts[check] = "refused", str(refusal).replace(folder, "")
            except NotRun as reason:
                verdicts[check] = "not run", str(reason)
            except Exception as crash:
                verdicts[check] = "CRASHED", repr(crash)
    return verdicts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(zoo.modelling_sources()))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checks", type=lambda text: text.split(","), default=CHECKS, help=",".join(CHECKS))
    options, counts = parser.parse_args(), Counter()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for family in options.families:
        try:
            verdicts = judge(family, options.seed, options.checks)
        except Exception as error:
            verdicts = {"model": ("not built", repr(error))}
        for check, (verdict, reason) in verdicts.items():
            counts[check, verdict] += 1
            if verdict != "right":
                print(f"{family} {check}: {verdict}: {' '.join(reason.split())[:200]}", flush=True)
    print(*(f"{check}: {count} {verdict}" for (check, verdict), count in sorted(counts.items())), sep="\n")
    sys.exit(any(verdict.isupper() for _, verdict in counts))
