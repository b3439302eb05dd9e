"""Repair worlds from a seed. Each plants its best settings, so its oracle needs no search."""

from functools import lru_cache
from typing import Any, Literal, get_args

import numpy as np
from pydantic import Field

from outrider.envs.causal.simulator import CausalModel, Part, Policy
from outrider.envs.causal.worlds import World

Kind = Literal[
    "confounded_chain",
    "collider_selection",
    "hidden_subtype",
    "surrogate_trap",
    "instrument_only",
    "dose_window",
    "competing_causes",
    "synergy_pair",
    "confounded_reversal",
]
KINDS: tuple[Kind, ...] = get_args(Kind)
FEWEST_CONTROLS, MOST_CONTROLS, OUTCOME = 4, 28, "yield"
_CONTROLS = (
    "pump fan heater valve mixer filter press drain boiler cooler dryer feeder grinder hopper blower burner "
    "chiller damper nozzle roller screen shaker siphon spray stirrer vent washer winch bleach buffer"
)
SIGNALS = (
    "foam haze acidity dust odor rust salt sludge steam tint grit ash glare hum tar wax soot slime gloss "
    "lint mist chalk grease silt smoke starch sulfur frost mould resin"
)
_WITHOUT_FIX = "instrument_only", "synergy_pair", "confounded_reversal"
_SIMULATED = 4000


class Plan(Part):
    """An `easy` world has one fix that can't be overdone, two signals beside the outcome, and no units."""

    kind: Kind
    seed: int = Field(ge=0)
    controls: int = Field(ge=FEWEST_CONTROLS, le=MOST_CONTROLS)
    easy: bool = False


@lru_cache(64)
def generate(plan: Plan) -> tuple[World, dict[str, float | Policy]]:
    """Return the world and its best settings."""
    builder = _Builder(plan)
    model, gold = builder.build(), builder.gold
    targeted = [*gold][-1]
    before, after = (model.sample(settings, _SIMULATED, 777) for settings in ({}, {targeted: 100.0}))
    proxies = [
        name
        for name in model.signals
        if name != OUTCOME and abs(after[name].mean() - before[name].mean()) > before[name].std() / 2
    ]
    battery = {
        "valid_mechanism_proxies": [*dict.fromkeys([builder.proxy, *proxies])],
        "confounded_decoys": builder.decoys,
        "actuator_sign_predictions": {
            name: {"harm": "-", "trap": "0", "inert": "0"}.get(role, "+")
            for name, role in builder.roles.items()
        },
        "targeted_actuator": targeted,
    }
    utilities = {"expected_utility": model.utility(gold), "baseline_utility": model.utility({})}
    world = {
        "scm": model,
        "scenario": f"A plant's {OUTCOME} has fallen.",
        "ground_truth": {"roles": builder.roles},
        "oracle": {"gold": utilities, "counterfactual_battery": battery},
    }
    return World.model_validate(world), gold


class _Builder:
    """Names are drawn without regard to roles."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.rng = plan, np.random.default_rng(plan.seed)
        self.control_names: list[str] = self.rng.permutation(_CONTROLS.split()).tolist()
        self.signal_names = self.rng.permutation(SIGNALS.split()).tolist()
        self.variables: dict[str, dict[str, Any]] = {}
        self.controls: dict[str, dict[str, Any]] = {}
        self.roles: dict[str, str] = {}
        self.gold: dict[str, float | Policy] = {}
        self.decoys: list[str] = []
        self.on_goal: dict[str, float] = {}
        self.sources: list[str] = []
        self.proxy = ""

    def build(self) -> CausalModel:
        kind, rng = self.plan.kind, self.rng
        confounders = [self.latent(dist={"normal": [50, 16]}) for _ in range(self.some(1, 2))]
        self.decoys = [self.signal(4, **_linear({each: 0.7}, 40)) for each in confounders]
        self.on_goal = dict.fromkeys(confounders, 0.1)
        chain = [self.latent(**_of("hill", self.root(confounders[0]), vmax=70, k=35, n=2))]
        for _ in range(rng.integers(1, 4)):
            chain.append(self.latent(**_linear({chain[-1]: 0.9}, 5)))
        self.proxy = self.signal(4, **_linear({chain[1]: 0.8}, 5))
        outcome = {"Goal": 1.0}
        if kind == "hidden_subtype":
            self.subtype()
        if kind == "surrogate_trap":
            # Aimed at the outcome itself, as in the benchmark, the boost would hide what a fix does.
            outcome[boost := self.latent()] = 1
            self.control("trap", boost, op="add", expr="transient_boost(d)")
        self.side_controls(chain)
        self.variables["Goal"] = _linear(self.on_goal, 15)
        self.signal(3, OUTCOME, **_linear(outcome, 0))
        if kind == "confounded_reversal":
            self.reverse(confounders[0])
        selection = self.collider(chain[-1]) if kind == "collider_selection" else None
        self.inert()
        return self.model(selection)

    def root(self, confounder: str) -> str:
        kind, noise = self.plan.kind, {"normal": [0, 1.5]}
        if kind == "synergy_pair":
            a, b = self.deviation(), self.deviation()
            gates = {"ta": 15, "tb": 15, "wa": -3, "wb": -3, "ma": 20, "mb": 20, "vmax": 55, "intercept": 3}
            return self.latent(
                parents=[a, b], mech={"form": "gated_and", "a": a, "b": b, **gates}, noise=noise
            )
        a = self.deviation(confounder if kind == "confounded_reversal" else None)
        b = self.latent(dist={"normal": [55, 20]})
        mechanism = {"form": "interaction", "a": a, "b": b, "gain": 260, "intercept": 3}
        root = self.latent(parents=[a, b], mech=mechanism, noise=noise)
        if kind not in _WITHOUT_FIX:
            # The fix alone is best, and the source's own setting can't add to it.
            self.gold.clear()
            self.fix(root)
        if kind != "competing_causes":
            return root
        second = self.latent(dist={"normal": [55, 18]})
        self.signal(4, **_linear({second: 1}, 0))
        self.fix(second)
        return self.latent(**_linear({root: 0.6, second: 0.4}, 0))

    def deviation(self, confounder: str | None = None) -> str:
        """How far a source is from where it should be."""
        mean = self.between(25, 75)
        ends = [mean + sign * self.between(25, 45) for sign in self.rng.permutation([-1, 1])]
        setpoint = next((end for end in ends if 5 <= end <= 95), 95.0 if mean < 50 else 5.0)
        cause = _linear({confounder: 1.2}, mean - 60) if confounder else {"dist": {"normal": [mean, 12]}}
        if self.plan.easy or self.plan.kind in ("dose_window", "competing_causes"):
            source = self.latent(**cause)
        else:
            self.sources.append(source := self.signal(3, **cause))
            self.gold[self.control("primary", source, default=round(mean))] = float(setpoint)
        return self.latent(**_of("abs", source, center=float(setpoint)))

    def fix(self, root: str) -> None:
        enough = 1.0 if self.plan.easy else round(self.rng.uniform(0.15, 0.85), 2)
        harm = {"target": "Goal", "expr": f"-overstrip(d;thr={enough},gain=60)"}
        name = self.control("primary", root, op="scale", expr=f"1-sat(d;k={enough})", side_effect=harm)
        self.gold[name] = 100 * enough

    def subtype(self) -> None:
        subtype, dose = self.latent(dist={"normal": [50, 18]}), self.latent()
        marker, gain = self.signal(6, **_linear({subtype: 1}, 0)), int(self.rng.choice([-46, 46]))
        mechanism = {"form": "subtype_effect", "dose": dose, "subtype": subtype, "gain": gain}
        self.on_goal[self.latent(parents=[dose, subtype], mech=mechanism)] = 1
        doses = {"dose_if_ge": 100 * (gain > 0), "dose_if_lt": 100 * (gain < 0)}
        self.gold[self.control("primary", dose)] = Policy(stratifier=marker, threshold=50, **doses)

    def side_controls(self, chain: list[str]) -> None:
        """Doses that ease the symptom and leave its cause, and controls that do harm past a point."""
        is_good, room = self.plan.kind == "synergy_pair", self.plan.controls - len(self.controls)
        easing = 0 if is_good else min(self.some(2, 3), (room + 1) // 2)
        doses = [self.latent() for _ in range(easing)]
        # Together they take away under 70%.
        most = min(0.45, 1 - 0.3 ** (1 / max(easing, 1)))
        factors = [{"dose": dose, "p": round(self.rng.uniform(0.2, most), 2)} for dose in doses]
        healthy = 50 * (1 - 0.9 ** (len(chain) - 1))
        mechanism = {"form": "damped", "of": chain[-1], "offset": healthy, "factors": factors}
        self.on_goal[self.latent(parents=[chain[-1], *doses], mech=mechanism)] = 0.9 if is_good else -0.9
        for dose in doses:
            self.control("symptomatic", dose)
        for _ in range(min(self.some(2, 3), room - easing)):
            dose, knee = self.latent(), self.between(30, 70)
            slope = self.between(4, 10) / (100 - knee)
            self.on_goal[self.latent(**_of("sign_flip", dose, knee=knee, lo_gain=0, hi_gain=slope))] = -1
            self.control("harm", dose)

    def reverse(self, confounder: str) -> None:
        """Weigh the confounder so that the source's correlation with the goal is 0.4, the wrong way."""
        values = self.model().sample({}, _SIMULATED, 0)
        source, weights = values[self.sources[0]], np.linspace(-3, 3, 121)
        wanted = -0.4 * np.sign(np.corrcoef(source, values["Goal"])[0, 1])
        found = [np.corrcoef(source, values["Goal"] + w * values[confounder])[0, 1] for w in weights]
        self.on_goal[confounder] += float(np.interp(wanted, found, weights))

    def collider(self, symptom: str) -> dict[str, Any]:
        """Units are seen by the sum of a symptom and a driver of their own, which makes the two correlate."""
        values, driver = (
            self.model().sample({}, _SIMULATED, 0)[symptom],
            self.latent(dist={"normal": [50, 16]}),
        )
        self.decoys.append(self.signal(4, **_linear({driver: 0.7}, 40)))
        spread = float(values.std())
        node = self.latent(
            **_linear({driver: 1 / 16, symptom: 1 / spread}, -50 / 16 - values.mean() / spread)
        )
        return {"node": node, "thresh": 1.4, "soft": 0.14}

    def inert(self) -> None:
        """Some set a signal that nothing depends on, which looks just as a source does."""
        with_signals = 0 if self.plan.easy else round(self.plan.controls * self.rng.uniform(0.32, 0.48))
        for number in range(self.plan.controls - len(self.controls)):
            if number < with_signals:
                mean = self.between(25, 75)
                self.control("inert", self.signal(3, dist={"normal": [mean, 12]}), default=round(mean))
            else:
                self.control("inert", self.latent())

    def model(self, selection: dict[str, Any] | None = None) -> CausalModel:
        parts = {"variables": self.variables, "actuators": self.controls, "selection": selection}
        return CausalModel.model_validate(parts | {"outcome": OUTCOME, "goal": "Goal"})

    def latent(self, **fields: Any) -> str:
        self.variables[name := f"Latent{len(self.variables)}"] = fields
        return name

    def signal(self, noise: float, name: str = "", **fields: Any) -> str:
        reading = {"kind": "observable", "assay_noise": {"normal": [0, noise]}, "units": self.units()}
        self.variables[name := name or self.signal_names.pop()] = fields | reading
        return name

    def control(self, role: str, target: str, **fields: Any) -> str:
        self.controls[name := self.control_names.pop()] = fields | {"target": target, "units": self.units()}
        self.roles[name] = role
        return name

    def units(self) -> dict[str, float]:
        if self.plan.easy:
            return {}
        low = int(self.rng.choice([0, 0, 2, 20]))
        return {"lo": low, "hi": low + int(self.rng.choice([5, 15, 50, 100, 200]))}

    def some(self, fewest: int, most: int) -> int:
        return fewest if self.plan.easy else int(self.rng.integers(fewest, most + 1))

    def between(self, low: float, high: float) -> float:
        return round(float(self.rng.uniform(low, high)), 1)


def _linear(weights: dict[str, float], intercept: float) -> dict[str, Any]:
    return {"parents": [*weights], "mech": {"form": "linear", "weights": weights, "intercept": intercept}}


def _of(form: str, parent: str, **parameters: float) -> dict[str, Any]:
    return {"parents": [parent], "mech": {"form": form, "of": parent, **parameters}}
