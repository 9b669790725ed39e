"""Models with drafts, and an MTP head written with transformers' own modules."""

import copy

import torch
from families import build, own_logits, randomized
from safetensors.torch import load_file, save_file

import thinbit
from thinbit.llm.pages import Piece


def with_depth(model, draft, depth):
    generator = thinbit.Generator(model, draft=draft)
    generator._draft.depth = depth
    return generator


@torch.no_grad()
def noisy_copy(model, noise=0.1):
    """It agrees with the model on some tokens."""
    other = copy.deepcopy(model)
    weight = other.lm_head.weight
    weight += torch.randn_like(weight) * weight.std() * noise
    return other


def record_drafts(monkeypatch):
    """A list that gets each sequence's tokens and drafts, at every proposal."""
    from thinbit.llm.speculation.speculator import Speculator

    found, propose = [], Speculator.propose

    def spy(self, sequences):
        drafts = propose(self, sequences)
        found.extend((list(each.tokens), own) for each, own in zip(sequences, drafts, strict=True) if own)
        return drafts

    monkeypatch.setattr(Speculator, "propose", spy)
    return found


def record_moves(monkeypatch):
    """A list that gets how many drafts were accepted before each piece that was queued behind them."""
    found, settled = [], Piece.settled
    monkeypatch.setattr(Piece, "settled", lambda piece, accepted: found.append(accepted) or settled(piece, accepted))
    return found


def assert_likeliest(logits, tokens, tolerance):
    assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() <= tolerance


def assert_continues(model, prompt, tokens, tolerance):
    assert_likeliest(own_logits(model, [*prompt, *tokens[:-1]], len(tokens)), tokens, tolerance)


class ReferenceHead:
    """Qwen3.5's MTP head without a cache: a transformers model of one block, on the joined inputs."""

    def __init__(self, family):
        self.model = build(family)
        self.body = build(family, layer_types=["full_attention"], num_hidden_layers=1).model
        self.norms = [randomized(copy.deepcopy(self.body.norm)) for _ in range(2)]
        size = self.model.config.hidden_size
        self.fc = torch.randn(size, 2 * size) * (2 * size) ** -0.5

    def save(self, folder, *, split_experts=False):
        self.model.save_pretrained(folder)
        tensors = {key: each for key, each in self.body.state_dict().items() if "embed_tokens" not in key}
        tensors |= {"fc.weight": self.fc, "pre_fc_norm_embedding.weight": self.norms[0].weight}
        tensors["pre_fc_norm_hidden.weight"] = self.norms[1].weight
        if split_experts:
            gate, up = tensors.pop("layers.0.mlp.experts.gate_up_proj").chunk(2, 1)
            for name, stack in {"gate": gate, "up": up, "down": tensors.pop("layers.0.mlp.experts.down_proj")}.items():
                tensors |= {f"layers.0.mlp.experts.{at}.{name}_proj.weight": each for at, each in enumerate(stack)}
        tensors = {f"mtp.{key}": each.detach().clone() for key, each in tensors.items()}
        save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})
        return type(self.model).from_pretrained(folder)

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """Those from which each draft is taken."""
        hidden, found = self.model.model(torch.tensor([tokens[:-1]])).last_hidden_state, []
        for count in range(len(drafts)):
            embedded = self.model.model.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]]))
            joined = torch.cat([self.norms[0](embedded), self.norms[1](hidden)], -1) @ self.fc.T
            last = self.body(inputs_embeds=joined).last_hidden_state[:, -1:]
            hidden = torch.cat([hidden, last], 1)
            found.append(self.model.lm_head(last)[0, 0])
        return torch.stack(found)
