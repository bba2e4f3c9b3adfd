"""MTP: the prediction layer that GLM-4.5 keeps after its last, in DeepSeek-V3's naming."""

import torch
from torch import Tensor

from drafter_svc.methods.heads.attention import Rows
from drafter_svc.methods.heads.base import RecurrentDrafter
from drafter_svc.methods.heads.layers import Layer, Parts
from drafter_svc.methods.heads.tensors import Target
from drafter_svc.settings import DrafterSettings
from draftwire.backends.base import open_backend
from draftwire.backends.routing import route_in_groups
from draftwire.models.blueprint import Grouping, Parameter


class MtpDrafter(RecurrentDrafter):
    """Uses the first such layer, at every depth."""

    def __init__(self, settings: DrafterSettings, target: Target) -> None:
        config, name = target.checkpoint.config, f"model.layers.{target.layers}"
        if config.model_type != "glm4_moe":
            raise ValueError(
                f"--method mtp needs a model of type glm4_moe, not {config.model_type}"
            )
        tensors = target.tensors(f"{name}.")
        if f"{name}.enorm.weight" not in tensors:
            raise ValueError("it has no prediction layer: --method model drafts with all of it")
        parts = Parts(tensors, config, open_backend(settings.model))
        self._embedding_norm = parts.norm(f"{name}.enorm")
        self._state_norm = parts.norm(f"{name}.hnorm")
        self._join = parts.linear(2 * parts.width, {f"{name}.eh_proj": parts.width})
        layer = Layer(parts, name, mlp=_Mixture(parts, f"{name}.mlp"))
        self._norm = parts.norm(f"{name}.shared_head.norm")

        # The layer may carry copies of the target's tables, which spares fetching other files.
        shape = target.vocab_size, parts.width
        head, table = f"{name}.shared_head.head.weight", f"{name}.embed_tokens.weight"
        weight = tensors.take(head, *shape) if head in tensors else target.lm_head()
        self._head = parts.device.linear(weight, None)
        embedding = tensors.take(table, *shape) if table in tensors else target.embedding()
        taps = (target.layers + 1,)
        super().__init__(settings, target, parts, layers=[layer], taps=taps, embedding=embedding)

    def extend(self, features: Tensor, rows: Rows) -> Tensor:
        return self.advance(features, rows)

    def advance(self, states: Tensor, rows: Rows) -> Tensor:
        joined = torch.cat([self._embedding_norm(self.embed(rows)), self._state_norm(states)], -1)
        return self._norm(self.layers[0](self._join(joined), rows))

    def project(self, states: Tensor) -> Tensor:
        return self._head(states)


class _Mixture:
    def __init__(self, parts: Parts, name: str) -> None:
        self._config = config = parts.config
        count, inner = config.n_routed_experts, config.moe_intermediate_size
        self._router = parts.linear(parts.width, {f"{name}.gate": count})
        bias = Parameter(f"{name}.gate.e_score_correction_bias", (count,))
        self._bias = parts.vector(bias.name, count)
        self._grouping = Grouping(
            bias, config.n_group, config.topk_group, config.routed_scaling_factor
        )
        self._experts = [parts.mlp(f"{name}.experts.{index}", inner) for index in range(count)]
        self._shared = parts.mlp(f"{name}.shared_experts", inner * config.n_shared_experts)

    def __call__(self, x: Tensor) -> Tensor:
        config, logits = self._config, self._router(x)
        chosen, shares = route_in_groups(
            logits,
            self._bias,
            self._grouping,
            config.num_experts_per_tok,
            renormalise=config.norm_topk_prob,
        )
        out = self._shared(x)
        for expert in set(chosen.flatten().tolist()):
            rows, places = torch.where(chosen == expert)
            weighed = self._experts[expert](x[rows]) * shares[rows, places, None]
            out.index_add_(0, rows, weighed)
        return out
