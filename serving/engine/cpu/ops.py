"""The ops of `vllm._cpu_ops` that vLLM's standalone CPU runner calls, in torch.

`slots` maps a batch row to its request's row in the runner's tables. `starts` holds the batch
rows' offsets into the flat tokens. The runner samples one token a step and never speculates.
"""

import torch
from torch import Tensor


def _tokens(slots: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each flat token: its request's slot, and its offset among that request's new tokens."""
    rows = torch.repeat_interleave(starts[: len(slots) + 1].diff().long())
    return slots[rows], torch.arange(len(rows)) - starts[rows]


def gather_block_table(table: Tensor, output: Tensor, slots: Tensor, *_: object) -> None:
    output[: len(slots)] = table[slots]


def compute_slot_mapping(
    table: Tensor, mapping: Tensor, slots: Tensor, starts: Tensor, positions: Tensor,
    block_size: int, enabled: bool, padding: int,
) -> None:  # fmt: skip
    mapping.fill_(padding)
    if enabled:
        owners = _tokens(slots, starts)[0]
        positions = positions[: len(owners)]
        blocks = table[owners, positions // block_size].long()
        mapping[: len(owners)] = blocks * block_size + positions % block_size


def prepare_prefill_inputs(
    input_ids: Tensor, _next_for_drafting: Tensor, slots: Tensor, starts: Tensor,
    token_ids: Tensor, _prefill_lengths: Tensor, computed: Tensor,
) -> None:  # fmt: skip
    owners, offsets = _tokens(slots, starts)
    input_ids[: len(owners)] = token_ids[owners, computed[owners] + offsets]


def prepare_pos_seq_lens(
    slots: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    owners, offsets = _tokens(slots, starts)
    positions[: len(owners)] = computed[owners] + offsets
    lengths.zero_()
    lengths[: len(slots)] = computed[slots] + starts[: len(slots) + 1].diff()


def combine_sampled_and_draft_tokens(
    input_ids: Tensor, slots: Tensor, last_sampled: Tensor, starts: Tensor,
    lengths: Tensor, prefill_lengths: Tensor, *_: object,
) -> Tensor:  # fmt: skip
    """Put each decoding request's last token in place. Returns the tokens to take logits at."""
    last = starts[1 : len(slots) + 1].long() - 1
    decoding = lengths > prefill_lengths[slots]
    input_ids[last[decoding]] = last_sampled.view(-1)[slots[decoding]].to(input_ids.dtype)
    return last


def post_update(
    slots: Tensor, computed: Tensor, last_sampled: Tensor, counts: Tensor | None,
    sampled: Tensor, num_sampled: Tensor, num_rejected: Tensor,
    starts: Tensor, token_ids: Tensor, totals: Tensor,
) -> None:  # fmt: skip
    computed[slots] += starts[: len(slots) + 1].diff() - num_rejected
    slots, tokens = slots[num_sampled > 0], sampled[num_sampled > 0, 0]
    last_sampled.view(-1)[slots] = tokens.to(last_sampled.dtype)
    token_ids[slots, totals[slots]] = tokens.to(token_ids.dtype)
    totals[slots] += 1
    if counts is not None:
        counts[slots, tokens] += 1


def get_prompt_logprobs_token_ids(
    _count: int, starts: Tensor, slots: Tensor, computed: Tensor, token_ids: Tensor
) -> Tensor:
    owners, offsets = _tokens(slots, starts)
    following = (computed[owners] + offsets + 1).clamp(max=token_ids.shape[1] - 1)
    return token_ids[owners, following].long()


def gumbel_sample(
    logits: Tensor, slots: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor,
    apply_temperature: bool, *_: object,
) -> Tensor:  # fmt: skip
    """The noise depends on a request's seed and position alone, never on its batch."""
    tokens = logits.argmax(-1)
    for row in temperatures[slots].nonzero().view(-1).tolist():
        slot = slots[row]
        seed = hash((int(seeds[slot]), int(positions[row])))
        generator = torch.Generator().manual_seed(seed)
        uniform = torch.rand(logits.shape[1], generator=generator, dtype=torch.float64)
        scaled = logits[row] / temperatures[slot] if apply_temperature else logits[row]
        tokens[row] = (scaled - (-uniform.log()).log()).argmax()
    return tokens


def apply_logit_bias(
    logits: Tensor, slots: Tensor, positions: Tensor,
    num_allowed: Tensor, allowed_ids: Tensor,
    num_biased: Tensor, biased_ids: Tensor, biases: Tensor,
    min_lengths: Tensor, num_stops: Tensor, may_restore: Tensor, stop_ids: Tensor,
    _any_may_restore: bool,
) -> None:  # fmt: skip
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if len(allowed := allowed_ids[slot, : num_allowed[slot]]):
            kept = row[allowed]
            row.fill_(-torch.inf)
            row[allowed] = kept
        row[biased_ids[slot, : num_biased[slot]]] += biases[slot, : num_biased[slot]]
        if position + 1 < min_lengths[slot]:
            stops = stop_ids[slot, : num_stops[slot]]
            kept = row[stops]
            row[stops] = -torch.inf
            if may_restore[slot] and row.max() == -torch.inf:  # the grammar allows only stopping
                row[stops] = kept


OPS = (
    gather_block_table,
    compute_slot_mapping,
    prepare_prefill_inputs,
    prepare_pos_seq_lens,
    combine_sampled_and_draft_tokens,
    post_update,
    get_prompt_logprobs_token_ids,
    gumbel_sample,
    apply_logit_bias,
)
