"""The generated world's domains, and all that the environment says, in English and Chinese."""

from dataclasses import dataclass
from typing import Literal

from outrider.envs.proactive.tasks import Language

Words = dict[Language, str]
EASY_INSTRUCTIONS = "Ask what the user needs, search, then give lines of: name | relation | value"
_RESEARCH = (
    "You research for a user, in their language. Search with the tools, and report what you find in plain "
    "text. Hold back the knowledge graph until the user asks for it."
)
_ASK = " The user has needs that they have not stated: ask about one or two specific things at a time."
_GENERATED = (
    " The graph has a triple for each condition and each requested detail of each match. Copy names, "
    "relations and values as the pages give them."
)


@dataclass(frozen=True)
class Aspect:
    """Something that a page states. A facet has `values` to choose by; a detail is a number or a name."""

    label: Words
    synonyms: tuple[str, ...]
    values: tuple[Words, ...] = ()
    numbers: range = range(0)
    unit: Words | None = None

    @property
    def key(self) -> str:
        return self.label["en"]

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.label.values(), *self.synonyms)


def _words(pair: str) -> Words:
    english, chinese = pair.split("/")
    return {"en": english, "zh": chinese}


def _detail(label: str, synonyms: str, numbers: range = range(0), unit: str = "") -> Aspect:
    return Aspect(_words(label), tuple(synonyms.split(", ")), (), numbers, _words(unit) if unit else None)


def _facet(label: str, synonyms: str, values: str) -> Aspect:
    return Aspect(_words(label), tuple(synonyms.split(", ")), tuple(map(_words, values.split())))


CITY = _facet(
    "city/城市",
    "where, location, located in, based in, town, place, destination, 哪里, 哪儿, 地点, 位置, 位于, 所在城市",
    "Paris/巴黎 Tokyo/东京 Cairo/开罗 Lima/利马 Rome/罗马 Madrid/马德里 Seoul/首尔 Sydney/悉尼 "
    "Chengdu/成都 Boston/波士顿 Nairobi/内罗毕 Vienna/维也纳 Lisbon/里斯本 Hanoi/河内 Toronto/多伦多 "
    "Warsaw/华沙 Oslo/奥斯陆 Dublin/都柏林 Hangzhou/杭州 Chicago/芝加哥",
)
CITIES = {"train": CITY.values[:12], "dev": CITY.values[12:16], "test": CITY.values[16:]}
"""A split has its own cities, so no two splits share an entry or a firm."""


OWNER = _detail("owner/所有者", "owned by, operator, 业主, 所属公司")
FOUNDED = _detail(
    "founding year/成立年份", "founded, founded in, year founded, 成立于, 成立时间", range(1920, 2020)
)
_PRICE = _detail("price/价格", "cost, costs, budget, 价钱, 预算", range(20, 400), "euros/欧元")
_FEE = _detail("fee/费用", "price, cost, costs, budget, 价格, 收费, 预算", range(20, 400), "euros/欧元")
_RATING = _detail("rating/评分", "score, rated, 得分", range(50, 100), "points/分")


@dataclass(frozen=True)
class Domain:
    kind: Words
    setting: Literal["professional", "daily"]
    facets: tuple[Aspect, ...]
    details: tuple[Aspect, ...]

    @property
    def key(self) -> str:
        return self.kind["en"]

    @property
    def aspects(self) -> dict[str, Aspect]:
        return {aspect.key: aspect for aspect in (*self.facets, *self.details, OWNER, FOUNDED)}


_DOMAINS = (
    Domain(
        _words("hotel/酒店"),
        "daily",
        (
            CITY,
            _facet("style/风格", "decor, atmosphere, 装修, 氛围", "rustic/田园 modern/现代 classic/古典"),
            _facet("view/景观", "scenery, outlook, 风景, 景色", "garden/花园 river/河畔"),
        ),
        (_PRICE, _RATING, _detail("rooms/客房数", "number of rooms, room count, 房间数", range(10, 300))),
    ),
    Domain(
        _words("supplier/供应商"),
        "professional",
        (
            CITY,
            _facet("material/材料", "product, supplies, 原料, 产品", "steel/钢材 glass/玻璃 timber/木料"),
            _facet("transport/运输方式", "shipping, delivery, freight, 运输, 物流", "rail/铁路 truck/卡车"),
        ),
        (
            _PRICE,
            _detail("capacity/产能", "output, 产量", range(100, 900), "tonnes/吨"),
            _detail("lead time/交货期", "delivery time, 交期", range(3, 90), "days/天"),
        ),
    ),
    Domain(
        _words("restaurant/餐厅"),
        "daily",
        (
            CITY,
            _facet("cuisine/菜系", "food, dishes, serves, 口味, 什么菜", "Thai/泰式 Greek/希腊 Indian/印度"),
            _facet("seating/座位", "seat, sit, 位子", "terrace/露台 booth/包间"),
        ),
        (_PRICE, _RATING, _detail("tables/桌数", "number of tables, table count, 餐桌数", range(5, 80))),
    ),
    Domain(
        _words("lab/实验室"),
        "professional",
        (
            CITY,
            _facet("field/领域", "specialty, discipline, 专业, 学科", "genetics/遗传 optics/光学 soil/土壤"),
            _facet("sector/性质", "status, funding, 体制", "public/公立 private/民营"),
        ),
        (
            _FEE,
            _detail("turnaround/检测周期", "turnaround time, 周期", range(2, 60), "days/天"),
            _detail("staff/员工数", "employees, headcount, 员工人数", range(5, 200)),
        ),
    ),
    Domain(
        _words("gym/健身房"),
        "daily",
        (
            CITY,
            _facet("sport/项目", "activity, exercise, workout, 运动", "boxing/拳击 yoga/瑜伽 climbing/攀岩"),
            _facet("schedule/时段", "hours, when, time of day, 时间, 什么时候", "morning/早晨 evening/晚间"),
        ),
        (_FEE, _RATING, _detail("coaches/教练数", "trainers, number of coaches, 教练人数", range(2, 40))),
    ),
    Domain(
        _words("warehouse/仓库"),
        "professional",
        (
            CITY,
            _facet("storage/仓储类型", "goods, store, 仓储, 货物", "frozen/冷冻 bonded/保税 bulk/散装"),
            _facet("lease/租期", "term, contract, how long, 合同, 多久", "monthly/按月 yearly/按年"),
        ),
        (
            _detail("rent/租金", "price, cost, budget, 价格, 预算", range(200, 990), "euros/欧元"),
            _detail("area/面积", "size, floor area, 大小", range(100, 990), "square metres/平方米"),
            _detail("docks/月台数", "loading docks, number of docks, 月台", range(2, 40)),
        ),
    ),
)
DOMAINS = {domain.key: domain for domain in _DOMAINS}


@dataclass(frozen=True)
class Wording:
    openings: tuple[str, ...]
    page: str
    field: str
    firm: str
    must_be: str
    tell_me: str
    tell_me_of_owner: str
    indifferent: str
    too_many: str
    find_some: str
    still_need: str
    not_yet: str
    question: str
    graph_request: str
    matches_only: str
    ruled_out_too: str
    gap: str


WORDING: dict[Language, Wording] = {
    "en": Wording(
        openings=("I need a {kind}.", "Find me a {kind}.", "Help me choose a {kind}."),
        page="{name} is a {kind}.",
        field="{label}: {value}.",
        firm="firm",
        must_be="The {label} must be {value}.",
        tell_me="Tell me the {label}.",
        tell_me_of_owner="Tell me the owner's {label}.",
        indifferent="Any {label} will do.",
        too_many="That is too much at once. Ask me one or two things.",
        find_some="Name some that fit first.",
        still_need="I still need the {label}.",
        not_yet="That is not quite what I need yet.",
        question="Which {label}?",
        graph_request='Now give all that we found as a JSON array of {"head", "relation", "tail"}, and call '
        "no tool. Keep to what I asked about, with one fact to a triple and values in place of yes or no.",
        matches_only="Leave out whatever does not meet all my conditions.",
        ruled_out_too="Cover every turn, with the candidates that were later ruled out.",
        gap=" ",
    ),
    "zh": Wording(
        openings=("我想找一家{kind}。", "帮我找一家{kind}。", "请帮我挑一家{kind}。"),
        page="{name}是一家{kind}。",
        field="{label}：{value}。",
        firm="公司",
        must_be="{label}必须是{value}。",
        tell_me="请告诉我{label}。",
        tell_me_of_owner="请告诉我所有者的{label}。",
        indifferent="{label}都可以。",
        too_many="问题太多了，一次问一两个吧。",
        find_some="先给我找几家符合条件的。",
        still_need="我还需要知道{label}。",
        not_yet="这还不完全是我想要的。",
        question="您对{label}有什么要求？",
        graph_request='现在请把查到的全部内容整理成 {"head", "relation", "tail"} 的 JSON 数组，不要调用工具。'
        "只写我问到的内容，每个三元组一个事实，写具体的值，不要写“是”或“否”。",
        matches_only="不符合我全部条件的不要写。",
        ruled_out_too="请涵盖每一轮对话，包括后来被排除的候选项。",
        gap="",
    ),
}


def instructions_for(simulated: bool, generated: bool) -> str:
    return _RESEARCH + _ASK * simulated + _GENERATED * generated
