import math
import random

from voxfeed.io.eviction import EvictionOrder


def test_the_first_to_go_is_the_one_needed_last():
    rng, order, expected, head = random.Random(0), EvictionOrder(), {}, 0

    def next_use(key):
        return min([number for number, keys in expected.items() if key in keys], default=math.inf)

    for _ in range(5000):
        number, keys, choice = head + rng.randrange(6), set(rng.sample(range(40), 5)), rng.random()
        if choice < 0.3 and number not in expected:
            order.expect(keys, number)
            expected[number] = keys
        elif choice < 0.5:
            head += number == head
            order.done(number, head)
            expected = {each: keys for each, keys in expected.items() if each != number and each >= head}
        elif choice < 0.7:
            order.put(keys)
        elif order.idle:
            first = order.first()
            assert next_use(first) == max(map(next_use, order.idle))
            del order.idle[first]


def test_of_those_not_expected_the_oldest_goes():
    order = EvictionOrder()
    order.put("abc")
    order.put("a")
    assert [order.first() for _ in range(4)] == ["b", "c", "a", None]
