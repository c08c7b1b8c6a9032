import random
import threading

from voxfeed.memory.budget import Budget, Reservation


def test_the_counts_are_always_the_sum_of_the_reservations():
    rng, budget = random.Random(0), Budget(10**9)
    kinds = [("a", False), ("a", True), ("b", False), ("b", False)]
    reservations = [Reservation(budget, use, evictable=evictable) for use, evictable in kinds]
    sizes, peak = [0] * 4, 0
    for _ in range(2000):
        (one, other), nbytes = rng.sample(range(4), 2), rng.choice([0, rng.randrange(1000)])
        if rng.random() < 0.5:
            reservations[one].resize(nbytes)
            sizes[one] = nbytes
        else:
            reservations[one].transfer(reservations[other], nbytes)
            sizes[one], sizes[other] = max(sizes[one] - nbytes, 0), sizes[other] + nbytes
        peak = max(peak, sum(sizes))
        assert [each.nbytes for each in reservations] == sizes
        assert (budget.used, budget.evictable, budget.peak) == (sum(sizes), sizes[1], peak)
        assert (budget.by_use["a"], budget.by_use["b"]) == (sum(sizes[:2]), sum(sizes[2:]))


def test_growing_evicts_no_more_than_it_must_and_an_overshoot_is_recorded():
    budget = Budget(100)
    cache = Reservation(budget, "cache", evictable=True)
    cache.resize(90)
    budget.evictors.append(lambda: bool(cache.nbytes) and cache.add(-10) is None)
    with Reservation(budget, "batch") as batch:
        batch.resize(35)
        assert (cache.nbytes, budget.peak, budget.obtainable) == (60, 95, 65)
        batch.resize(120)
        assert budget.peak_by_use == {"cache": 0, "batch": 120}
    assert budget.used == 0


def test_a_finalizer_neither_enters_nor_waits_for_a_lock_that_is_held():
    budget, calls = Budget(1), []
    with budget.lock:
        budget.unless_busy(lambda: calls.append("inside"))
        other = threading.Thread(target=budget.unless_busy, args=[lambda: calls.append("beside")])
        other.start()
        other.join()
    budget.unless_busy(lambda: calls.append("after"))
    assert calls == ["after"]
