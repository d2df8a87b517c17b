from nerv_jax.optim import EpochSchedule


def test_the_rate_decays_after_the_given_epochs():
    schedule = EpochSchedule(decay_after=4, decay_divisor=2)
    assert [schedule.rate_scale(done, []) for done in range(6)] == [1, 1, 1, 1, 0.5, 0.25]


def test_each_miss_of_the_best_divides_the_rate():
    schedule, losses = EpochSchedule(plateau_divisor=4), [5, 4, 4.5, 4.2, 3]
    assert [1 / schedule.rate_scale(n, losses[:n]) for n in range(6)] == [1, 1, 1, 4, 16, 16]


def test_averaging_ignores_the_most_recent_epochs():
    schedule, losses = EpochSchedule(average_patience=2), [5, 3, 3.5, 3.4, 3.3]
    assert [schedule.starts_averaging(losses[:n]) for n in range(6)] == [False] * 5 + [True]
