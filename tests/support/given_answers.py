from outrider import evaluate
from outrider.rollouts.application import find_application


def evaluate_answers(file, out=None, *, options, **settings):
    """Do what `eval search --answers FILE` does."""
    given = find_application("search").given_answers(file)
    return evaluate(given.environment, given.policy, out, options={**options, **given.options}, **settings)
