import asyncio

from pipelines.actors.leases import MISSED_RENEWALS, Leases


def test_only_a_sequence_that_is_no_longer_named_expires_and_only_once():
    expired = []

    async def run():
        leases = Leases(expired.append)
        leases.renew(["left"])
        for _ in range(3 * MISSED_RENEWALS):
            leases.renew(["live"])
            leases.next_round()

    asyncio.run(run())
    assert [(i + 1, names) for i, names in enumerate(expired) if names] == [
        (MISSED_RENEWALS, {"left"})
    ]
