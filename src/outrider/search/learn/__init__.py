"""The main job: documents in; a trained search agent and its held-out result out."""

from outrider.search.learn.job import learn

__all__ = ["learn"]
