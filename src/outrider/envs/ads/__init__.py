"""The `ads` environment: find out from a campaign's tables why its results changed."""

from outrider.envs.ads.environment import Ads
from outrider.envs.ads.reward import diagnosis_metrics

__all__ = ["Ads", "diagnosis_metrics"]
