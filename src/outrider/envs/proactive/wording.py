"""Everything that the environment itself says, in each language."""

from dataclasses import dataclass

from outrider.envs.proactive.brief import Language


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


def instructions(simulated: bool, generated: bool) -> str:
    return _RESEARCH + _ASK * simulated + _GENERATED * generated
