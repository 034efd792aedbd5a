from fleetrpc.tracker.scheduling.changes import Changes


def test_listeners_are_told_when_the_outermost_change_is_complete():
    changes, told = Changes(), []
    with changes:
        with changes:
            changes.tell([told.append], "inner")
        assert told == []
    assert told == ["inner"]


def test_a_listeners_own_change_is_told_after_those_before_it():
    changes, told = Changes(), []

    def change_more(_):
        with changes:
            changes.tell([told.append], "second")

    with changes:
        changes.tell([change_more, told.append], "first")
    assert told == ["first", "second"]
