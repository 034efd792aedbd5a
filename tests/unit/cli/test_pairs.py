import click
import pytest

from fleetrpc.cli.options.flags import PAIR


@pytest.mark.parametrize("text", ["ram!=8g", "ram != 8g", " ram!= 8g "])
def test_spaces_do_not_change_an_exclusion(text):
    assert PAIR.convert(text, None, None) == ("ram!", "8g")


@pytest.mark.parametrize("text", ["!=8g", " != 8g", "=8g", "ram"])
def test_a_pair_needs_a_name_and_a_sign(text):
    with pytest.raises(click.BadParameter, match="must be NAME=VALUE"):
        PAIR.convert(text, None, None)
