"""Faults made as a user would make them: through the stored parts and the public calls, on the PyTorch back end."""

import torch

import labkit

ROLES = ("gate", "up", "down")


def with_parts(weight, **changes):
    return labkit.QuantizedTensor.from_parts(weight.format, **weight.parts() | changes)


def format_of(layer):
    return getattr(layer.gate, "format", "plain")


def each_matrix(layer, change, roles=ROLES):
    return layer.replace(**{role: change(getattr(layer, role)) for role in roles})


def swap_gate_and_up(layer):
    return layer.replace(gate=layer.up, up=layer.gate)


def swap_nibbles(layer, roles=ROLES):
    def swapped(weight):
        codes = weight.parts()["codes"]
        pairs = codes.view(torch.uint8)
        return with_parts(weight, codes=(pairs % 16 * 16 + pairs // 16).view(codes.dtype))

    return each_matrix(layer, swapped, roles) if format_of(layer) in ("nvfp4", "mxfp4", "int4") else None


def one_global_scale(layer, choose):
    name = {"nvfp4": "global_scale", "fp8-tensor": "scales"}.get(format_of(layer))
    if name is None:
        return None
    scale = choose(layer.gate.parts()[name], layer.up.parts()[name])
    return each_matrix(layer, lambda weight: with_parts(weight, **{name: scale}), ("gate", "up"))


def change_global_scale_of_down(layer, change):
    if format_of(layer) != "nvfp4":
        return None
    return layer.replace(down=with_parts(layer.down, global_scale=change(layer.down.parts()["global_scale"])))


def shift_zero_points(layer, shift):
    def shifted(weight):
        codes = weight.parts()["codes"]
        one_in_each_field = 0x11111111 if weight.format == "int4" else 0x01010101
        ones, zeros = (with_parts(weight, codes=torch.full_like(codes, word)) for word in (one_in_each_field, 0))
        return weight.dequantize() - shift * (ones.dequantize() - zeros.dequantize())

    return each_matrix(layer, shifted) if format_of(layer) in ("int4", "int8") else None


def ignore_g_idx(layer):
    if format_of(layer) != "int4" or "g_idx" not in layer.gate.parts():
        return None
    return each_matrix(layer, lambda weight: with_parts(weight, g_idx=None))


IN_THE_EXPERTS = [
    ("gate-up-swapped", swap_gate_and_up),
    ("nibbles-swapped", swap_nibbles),
    ("nibbles-swapped", lambda layer: swap_nibbles(layer, ["down"])),
    ("one-global-scale", lambda layer: one_global_scale(layer, lambda gate, up: gate)),
    ("one-global-scale", lambda layer: one_global_scale(layer, lambda gate, up: up)),
    ("one-global-scale", lambda layer: one_global_scale(layer, torch.maximum)),
    ("zero-point-off-by-one", lambda layer: shift_zero_points(layer, 1)),
    ("zero-point-off-by-one", lambda layer: shift_zero_points(layer, -1)),
    ("g-idx-ignored", ignore_g_idx),
    ("no-clamp", lambda layer: layer.replace(swiglu_limit=None)),
    ("clamp-after-silu", lambda layer: layer.replace(clamp="after")),
    ("gain", lambda layer: change_global_scale_of_down(layer, torch.ones_like)),
    ("gain", lambda layer: change_global_scale_of_down(layer, torch.reciprocal)),
]


def route_in_16_bits(layer, x, input_ids):
    """The layer's own rule, reading rounded logits through an identity for a router."""
    if (gain := layer.extras.get("router_norm")) is not None:
        x = torch.nn.functional.rms_norm(x.float(), gain.shape, gain.float(), layer.spec.norm_eps).to(x.dtype)
    logits = (x.float() @ layer.router.float().T).to(x.dtype).float()
    count = len(layer.router)
    stack = torch.zeros(layer.num_experts, 1, count, device=x.device)
    options = vars(layer.spec) | {"activations": "none", "input_scales": None, "extras": layer._router().tensors()}
    router = labkit.MoELayer(
        stack, stack, stack.mT, torch.eye(count, device=x.device), **options | {"act_fn": "swiglu"}
    )
    return router.route(logits, input_ids, backend="torch")


class Engine:
    """Someone's implementation. A sloppy one keeps its router's logits and its intermediates in 16 bits."""

    def __init__(self, layer, x, input_ids, sloppy=False):
        self.layer, self.x, self.input_ids, self.sloppy = layer, x, input_ids, sloppy
        self.weights, self.ids = self.route(layer)
        self.routed = self.experts(layer, self.weights, self.ids)
        self.shared = self.shared_expert(layer.shared_expert) if layer.shared_expert else torch.zeros_like(x)
        self.right = self.routed + self.shared
        if (gain := layer.extras.get("final_norm")) is not None:
            normed = torch.nn.functional.rms_norm(self.right.float(), gain.shape, gain.float(), layer.spec.norm_eps)
            self.right = normed.to(x.dtype)

    def route(self, layer):
        if self.sloppy:
            return route_in_16_bits(layer, self.x, self.input_ids)
        return layer.route(self.x, self.input_ids, backend="torch")

    def experts(self, layer, weights, ids):
        if self.sloppy:
            dtype = self.x.dtype
            return layer.reference.routed(self.x, weights.to(dtype), ids, intermediate=dtype).to(dtype)
        return layer.routed(self.x, weights, ids, backend="torch")

    def shared_expert(self, shared):
        return self.experts(shared, *shared.route(self.x))

    def faults(self):
        """(name, part, output) for each fault that this layer allows."""
        layer, routed, shared = self.layer, self.routed, self.shared
        for name, plant in IN_THE_EXPERTS:
            wrong_routed = wrong_shared = None
            if faulty := plant(layer):
                wrong_routed = self.experts(faulty, self.weights, self.ids)
                yield name, "routed", wrong_routed + shared
            if faulty := layer.shared_expert and plant(layer.shared_expert):
                wrong_shared = self.shared_expert(faulty)
                yield name, "shared", routed + wrong_shared
            if wrong_routed is not None and wrong_shared is not None:
                yield name, "both", wrong_routed + wrong_shared

        some = torch.tensor([0, len(routed) // 2])
        yield "non-finite", "both", self.right.index_fill(0, some, torch.inf)
        yield "all-zero", "both", torch.zeros_like(routed)
        yield "gain", "routed", 2.5 * routed + shared
        yield "gain", "both", 0.85 * self.right
        yield "rows-dropped", "both", self.right.index_fill(0, some, 0)
        yield "not-renormalized", "routed", self.experts(layer, *self.route(layer.replace(renormalize=False))) + shared
        busiest = self.ids.flatten().bincount().argmax()
        yield (
            "expert-missing",
            "routed",
            self.experts(layer, self.weights, self.ids.where(self.ids != busiest, -1)) + shared,
        )
        if layer.shared_expert:
            yield "shared-expert-missing", "shared", routed
            yield "gain", "shared", routed + 2 * shared
            yield "rows-dropped", "routed", routed.index_fill(0, some, 0) + shared
