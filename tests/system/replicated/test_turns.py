"""An agent's turns: each continues its history, and gets what a cold run would."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import frozen, slowed, wait_until
from tests.support.turns import Turns, message, reading
from tests.system.replicated.conftest import (
    ANALYZER_BYTES,
    CACHE_TOKENS,
    QUEUE_ROWS,
    WATCHED,
    outcome,
    wait_until_whole,
)


@pytest.fixture(scope="module")
def alone(single, oracle):
    return Turns(single, oracle, **WATCHED)


@pytest.fixture(scope="module")
def paired(pair, oracle):
    wait_until_whole(pair)
    return Turns(pair, oracle, **WATCHED)


def test_turns_branches_and_edits_find_their_history_among_replicas_and_analyzers(paired):
    paired.check_a_tree_of_turns()


def test_other_marks_a_salt_or_a_bias_never_get_a_historys_scores(paired, oracle):
    document, question = message("tool", 200), message("user", 20)
    known = paired.ask([document, question])
    with paired.counting() as rows:
        own = paired.ask([document | {"role": "user"}, question])
        trusted = paired.ask([document | {"role": "system"}, question])
        salted = paired.ask(known["asked"], cache_salt="other")
        biased = paired.ask(known["asked"], 40, attention_biases={1: {4: 12}})
    assert (rows.reused, own["prompt"], trusted["prompt"]) == (0, known["prompt"], known["prompt"])
    assert [each["cached"] for each in (own, trusted, salted, biased)] == [208, 208, 0, 0]
    assert round(reading(known)[0], 3) not in {
        round(reading(each)[0], 3) for each in (own, trusted)
    }
    passages = (each["monitor"]["fired"][0]["passages"] for each in (own, trusted))
    assert [{passage["message"] for passage in each} for each in passages] == [{0, 1}, {1}]
    with oracle.biased([(1, 4, 12, 220)]):
        paired.check_spectra(biased)
    with paired.counting() as rows:  # the biased answer's tokens, without their bias
        after = paired.ask([*known["asked"], biased["message"], message("tool", 9)])
    assert 0 < rows.reused <= 220
    paired.check(own, trusted, after)


def test_a_turn_whose_analyzer_is_killed_gets_its_whole_history_again(paired, pair):
    def holders():
        return [
            s.labels["analyzer"] for s in pair.samples("headwatch_analyzer_sequences") if s.value
        ]

    first = paired.ask([message("tool", 300)])
    pair.wait_until_idle()
    logs = {each: str(each.open_files()) for each in pair.actors("Analyzer")}
    with paired.counting() as rows, ThreadPoolExecutor(1) as thread, slowed(*pair.engines()):
        turn = thread.submit(paired.ask, [*first["asked"], message("user", 20)], 250)
        (name,) = wait_until(holders)
        next(each for each in logs if re.search(f"Analyzer_{name}.log", logs[each])).kill()
    wait_until_whole(pair)
    assert rows.reused == 292
    assert rows.shipped > 320 + 249
    paired.check(turn.result())


def test_preempted_turns(alone, single):
    history = [message("tool", CACHE_TOKENS // 4)]
    alone.ask(history)
    before, each = single.metric("vllm:num_preemptions_total"), CACHE_TOKENS // 4 - 40
    conversations = [[*history, message("tool", each)] for _ in range(3)]
    with alone.counting() as rows, ThreadPoolExecutor(1) as thread, frozen(*single.engines()):
        turns = thread.submit(alone.ask_together, conversations, 80)
        wait_until(lambda: single.metric("headwatch_live_sequences") == 3)
    assert single.metric("vllm:num_preemptions_total") > before
    assert rows.reused >= 3 * (CACHE_TOKENS // 4 - 8)
    alone.check(*turns.result())


def test_a_prompt_ten_times_the_queue_is_checked_cold_cached_and_after_its_eviction(alone):
    """The last of the three is in vLLM's prefix cache, and no longer at the analyzer."""
    history = [message("tool", 10 * QUEUE_ROWS)]
    alone.check_spectra(alone.ask(history))
    with alone.counting() as rows:
        cached = alone.ask([*history, message("user", 20)])
    assert rows.shipped < 50
    words = message("tool", 81)["content"].split()
    for cut in range(1, ANALYZER_BYTES // 2**20 + 2):  # each leaves a MiB, and takes few blocks
        parts = zip(("system", "user"), (words[:cut], words[cut:]), strict=True)
        alone.ask([{"role": role, "content": " ".join(part)} for role, part in parts], 2)
    with alone.counting() as rows:
        evicted = alone.ask([*history, message("user", 21)])
    assert (evicted["cached"], rows.reused) == (10 * QUEUE_ROWS, 0)
    alone.check(cached, evicted)


def test_long_prompts_that_take_each_others_blocks_are_all_checked(alone):
    """No two fit into the KV cache, and each ends as soon as it is computed."""
    prompts = [[message("tool", CACHE_TOKENS // 2 + 100)] for _ in range(3)]
    for choice in alone.ask_together(prompts, 1):
        alone.check_spectra(choice)


def test_memory_stays_flat_over_many_conversations(alone, single):
    def converse(_):
        first = alone.ask([message("tool", 80)], 2)
        second = alone.ask([*first["asked"], first["message"], message("tool", 30)], 2)
        assert outcome(first) == outcome(second) == ("checked", None)

    def memory_after(count):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(converse, range(count)))
        single.wait_until_idle()
        assert ANALYZER_BYTES / 2 < single.metric("headwatch_analyzer_kept_bytes") <= ANALYZER_BYTES
        infos = (single.actors(name)[0].memory_info() for name in ("Replica", "Analyzer"))
        return [info.rss - info.shared for info in infos]

    # Each conversation makes over 2 MiB of checkpoints, and has 0.5 MiB of rows.
    before, after = memory_after(12), memory_after(40)
    assert max(late - early for early, late in zip(before, after, strict=True)) < 20 * 2**20
