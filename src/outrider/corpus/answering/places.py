"""How English turns a place's name into its adjective, and back."""

_PLACES = "", "a", "ia", "y", "e", "o", "as", "en", "ey", "ain", "and", "land", "eland", "any"
_ADJECTIVES = "ese", "ish", "ian", "ean", "an", "i"
_IRREGULAR = {
    "danish": "denmark",
    "dutch": "netherlands",
    "french": "france",
    "greek": "greece",
    "norwegian": "norway",
    "portuguese": "portugal",
    "spanish": "spain",
    "swiss": "switzerland",
    "thai": "thailand",
    "welsh": "wales",
}


def other_forms(word: str) -> list[str]:
    """Guess them for a word in lower case. Most guesses are no word, so check them."""
    forms = {each for pair in _IRREGULAR.items() if word in pair for each in pair}
    for own, others in (_PLACES, _ADJECTIVES), (_ADJECTIVES, _PLACES):
        for stem in (word.removesuffix(ending) for ending in own if word.endswith(ending)):
            # Scotland and Scottish, Finnish and Finland.
            stems = (stem, stem + stem[-1], stem.removesuffix(stem[-2])) if len(stem) > 1 else ()
            forms.update(each + ending for each in stems for ending in others)
    return sorted(forms - {word}) if word.isalpha() else []
