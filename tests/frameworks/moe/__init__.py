"""A `--user-dir` for fairseq: a transformer with a mixture of experts, whose gate overflows as it is sharpened."""

from fairseq.distributed import fsdp_wrap
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture
from torch import nn


class Gate(nn.Linear):
    sharpness = 1.0

    def set_num_updates(self, updates):
        self.sharpness = 1.0 if updates < 4 else 30.0

    def forward(self, x):
        odds = (super().forward(x) * self.sharpness).exp()  # origin
        return (odds / odds.sum(-1, keepdim=True)).max(-1, keepdim=True)


class MixtureOfExperts(nn.Module):
    def __init__(self, width, experts=4):
        super().__init__()
        self.gate = Gate(width, experts)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(experts))

    def forward(self, x, **_):
        weight, choice = self.gate(x)
        return x + weight * sum((choice == number) * expert(x) for number, expert in enumerate(self.experts))


@register_model("moe_transformer")
class MoETransformer(TransformerModel):
    @classmethod
    def build_encoder(cls, args, *rest):
        encoder = super().build_encoder(args, *rest)
        encoder.layers.insert(1, fsdp_wrap(MixtureOfExperts(args.encoder_embed_dim)))
        encoder.embed_positions._float_tensor.fill_(1e30)  # fairseq leaves it uninitialised, and never reads it
        return encoder


register_model_architecture("moe_transformer", "moe_transformer")(base_architecture)
