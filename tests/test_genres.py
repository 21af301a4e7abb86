"""Spellings and aliases of labels, suggestions for misspelt names, and genre ancestry."""

import pytest

from streamgenre.errors import ConfigError, DataError
from streamgenre.genres import (
    find_label,
    find_matching_labels,
    format_suggestion,
    get_ancestors,
    get_lineage,
    get_top_level_genre,
    normalize_label,
    require_label,
)

LABELS = ["hard rock", "hip-hop", "jazz", "metal", "rock", "soul"]


@pytest.mark.parametrize("name", ["hiphop", "Hip Hop", " HIP_HOP ", "hip\u2011hop", "hip\xa0hop", "Rap", "Hip-Hop/Rap"])
def test_spellings_and_aliases_match_one_label(name):
    assert find_label(name, LABELS) == "hip-hop"


def test_a_spelling_match_takes_precedence_over_an_alias():
    assert find_label("Heavy Metal", LABELS) == "metal"
    assert find_label("Heavy Metal", [*LABELS, "heavy metal"]) == "heavy metal"
    assert find_label("hip-hop", ["rap"]) == "rap"
    assert find_label("hiphop", ["hip hop", "hiphop"]) == "hiphop"
    assert find_matching_labels("hiphop", ["rap", "hip hop", "Hip-Hop"]) == ["hip hop", "Hip-Hop"]


def test_different_labels_keep_different_keys():
    names = [*LABELS, "-", "--", "\u0930\u093e\u0917", "\u0930\u094b\u0917", "80s", "90s"]
    assert len(set(map(normalize_label, names))) == len(names)


def test_only_a_close_match_is_suggested():
    assert format_suggestion("JazzFN", ["jazz-fm", "news"]) == "; did you mean 'jazz-fm'?"
    assert format_suggestion("polka", LABELS) == ""
    with pytest.raises(ConfigError, match=r"there is no genre 'jaz'; did you mean 'jazz'\?"):
        require_label("jaz", LABELS)


def test_each_ancestry_function_has_its_own_source_of_parents():
    assert get_lineage("metal---doom", {"metal": "rock"}) == ["rock", "metal", "metal---doom"]
    assert get_top_level_genre("metal", {"metal": "rock"}) == "rock"
    assert get_top_level_genre("metal---doom", {"metal": "rock"}) == "metal---doom"
    assert get_ancestors("metal---doom", {}) == ["rock", "metal"]
    assert get_ancestors("metal---doom", {"metal": None}) == ["metal"]


def test_a_cycle_is_an_error_in_a_taxonomy_but_not_in_stored_parents():
    cycle = {"doom": "metal", "metal": "rock", "rock": "metal"}
    with pytest.raises(DataError, match="'metal' is its own subgenre"):
        get_lineage("doom", cycle)
    assert get_ancestors("doom", cycle) == ["rock", "metal"]
