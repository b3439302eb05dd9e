"""tau2-bench's retail domain, on a small shop of our own, and on the real files if OUTRIDER_DATA has them."""

import gzip
import json
import os
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chat_server import chat_server, completion
from support.playing import call, play

from outrider import Endpoint, Episode, OutriderError, Reward, ScriptedPolicy, ToolError, evaluate
from outrider.envs.support import Retail
from outrider.envs.support.retail import mentions, read_domain, replay
from outrider.envs.support.retail_tools import WRITES, RetailDatabase, RetailTools, calculate
from outrider.evaluation.summary import summarise

TAU2 = Path(os.environ.get("OUTRIDER_DATA", "../shared/data")) / "tau2-retail"
HOME = {"address1": "1 Elm", "address2": "", "city": "Ely", "state": "NV", "country": "USA", "zip": "89301"}
AWAY = HOME | {"address1": "2 Oak"}
PRICES = {"red": 10.0, "blue": 12.5, "tin": 7.25, "gold": 90.0, "gone": 10.0}


def product(name, prices):
    variants = {
        id: {"item_id": id, "options": {"look": id}, "available": id != "gone", "price": price}
        for id, price in prices.items()
    }
    return {"product_id": name, "name": name.title(), "variants": variants}


def order(id, status, method="card", payments=1):
    item = {"name": "Mug", "product_id": "mug", "item_id": "red", "price": 10.0, "options": {"look": "red"}}
    history = [{"transaction_type": "payment", "amount": 20.0, "payment_method_id": method}] * payments
    contents = {"items": [item, item], "fulfillments": [], "payment_history": history}
    return {"order_id": id, "user_id": "ada", "address": HOME, "status": status, **contents}


METHODS = [
    {"id": "card", "source": "credit_card", "brand": "visa", "last_four": "1234"},
    {"id": "pal", "source": "paypal"},
    {"id": "gift", "source": "gift_card", "balance": 25.0},
    {"id": "spent", "source": "gift_card", "balance": 1.0},
]
ORDERS = [
    *(order(status, status) for status in ("pending", "delivered", "processed")),
    order("modified", "pending (item modified)"),
    order("gifted", "pending", "gift"),
    order("split", "pending", "gift", payments=2),
]
ADA = {
    "user_id": "ada",
    "name": {"first_name": "Ada", "last_name": "Moss"},
    "address": HOME,
    "email": "ada@example.com",
    "payment_methods": {method["id"]: method for method in METHODS},
    "orders": [record["order_id"] for record in ORDERS],
}
SHOP = {
    "products": {"mug": product("mug", PRICES), "hat": product("hat", {"felt": 5.0})},
    "users": {"ada": ADA},
    "orders": {record["order_id"]: record for record in ORDERS},
}
CANCEL = {"name": "cancel_pending_order", "arguments": {"order_id": "pending", "reason": "no longer needed"}}
TASK = {
    "id": "1",
    "user_scenario": {"instructions": {"reason_for_call": "Cancel the mugs.", "known_info": "You are Ada."}},
    "evaluation_criteria": {
        "actions": [CANCEL],
        "communicate_info": ["20"],
        "nl_assertions": ["The agent names the refund."],
        "reward_basis": ["DB", "NL_ASSERTION"],
    },
}
FILES = {"db.json": SHOP, "tasks.json": [TASK], "split_tasks.json": {"train": [], "test": ["1"]}}
MODIFY, EXCHANGE = "modify_pending_order_items", "exchange_delivered_order_items"
PAY, RETURN = "modify_pending_order_payment", "return_delivered_order_items"


@pytest.fixture
def tools():
    return RetailTools(RetailDatabase.model_validate(SHOP))


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "policy.md").write_text("Be kind.")
    return tmp_path


def run(tools, name, *values):
    return tools.run(name, dict(zip(tools.by_name[name].parameters["properties"], values, strict=True)))


def history(record):
    return [tuple(payment.values()) for payment in record["payment_history"]]


def balance(tools):
    return run(tools, "get_user_details", "ada")["payment_methods"]["gift"]["balance"]


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("cancel_pending_order", ("modified", "no longer needed"), "status"),
        ("cancel_pending_order", ("pending", "too dear"), "ordered by mistake"),
        ("cancel_pending_order", ("nothing", "no longer needed"), "order not found"),
        ("modify_pending_order_address", ("processed", *AWAY.values()), "status"),
        (PAY, ("delivered", "pal"), "status"),
        (PAY, ("split", "pal"), "exactly one payment"),
        (PAY, ("pending", "card"), "must differ"),
        (PAY, ("pending", "spent"), "too low"),
        (PAY, ("pending", "other"), "payment method not found"),
        (MODIFY, ("modified", ["red"], ["blue"], "card"), "status"),
        (MODIFY, ("pending", ["red"], ["red"], "card"), "must differ"),
        (EXCHANGE, ("pending", ["red"], ["blue"], "card"), "status"),
        *(
            (name, (order_id, *values), cause)
            for name, order_id in ((MODIFY, "pending"), (EXCHANGE, "delivered"))
            for values, cause in [
                ((["tin"], ["blue"], "card"), "does not hold"),
                ((["red"] * 3, ["blue"] * 3, "card"), "not that many"),
                ((["red", "red"], ["blue"], "card"), "same length"),
                ((["red"], ["felt"], "card"), "same product"),
                ((["red"], ["gone"], "card"), "not available"),
                ((["red"], ["gold"], "gift"), "too low"),
                (([], [], "card"), "at least 1"),
            ]
        ),
        (RETURN, ("pending", ["red"], "card"), "status"),
        (RETURN, ("delivered", ["red"], "pal"), "original payment method"),
        (RETURN, ("delivered", ["red"] * 3, "card"), "not that many"),
        ("modify_user_address", ("bob", *AWAY.values()), "user not found"),
        ("find_user_id_by_name_zip", ("Ada", "Moss", "00000"), "user not found"),
        ("get_item_details", ("mug",), "item not found"),
        ("get_product_details", ("red",), "product not found"),
    ],
)
def test_each_check_refuses_and_changes_nothing(tools, name, values, cause):
    with pytest.raises(ToolError, match=cause):
        run(tools, name, *values)
    assert tools.store.changes() == {}


def test_lookups(tools):
    assert run(tools, "find_user_id_by_email", "ADA@example.com") == "ada"
    assert run(tools, "find_user_id_by_name_zip", "ada", "MOSS", 89301) == "ada"
    assert list(run(tools, "list_all_product_types").items()) == [("Hat", "hat"), ("Mug", "mug")]
    assert run(tools, "get_item_details", "felt")["price"] == 5
    assert run(tools, "get_product_details", "mug") == SHOP["products"]["mug"]
    assert run(tools, "get_order_details", "pending") == SHOP["orders"]["pending"]
    assert run(tools, "transfer_to_human_agents", "Help") == "Transfer successful"
    assert len(tools.by_name) == 16 and tools.store.changes() == {}


def test_cancelling_refunds_each_entry_and_leaves_the_shared_database_alone(tools):
    record = run(tools, "cancel_pending_order", "split", "ordered by mistake")
    assert (record["status"], record["cancel_reason"]) == ("cancelled", "ordered by mistake")
    assert history(record)[2:] == [("refund", 20, "gift")] * 2 and balance(tools) == 65
    assert tools.store.database == RetailDatabase.model_validate(SHOP)


def test_addresses_are_replaced(tools):
    assert run(tools, "modify_pending_order_address", "modified", *AWAY.values())["address"] == AWAY
    assert run(tools, "modify_user_address", "ada", *AWAY.values())["address"] == AWAY
    run(tools, "modify_user_address", "ada", *HOME.values())
    assert tools.store.changes() == {"orders/modified/address": AWAY}


def test_a_new_payment_method_moves_both_balances(tools):
    record = run(tools, PAY, "modified", "gift")
    assert history(record)[1:] == [("payment", 20, "gift"), ("refund", 20, "card")] and balance(tools) == 5
    run(tools, PAY, "gifted", "pal")
    assert balance(tools) == 25


@pytest.mark.parametrize("new", [["blue", "tin"], ["tin", "blue"]])
def test_each_modified_item_gets_its_own_price_in_any_order(tools, new):
    record = run(tools, MODIFY, "pending", ["red", "red"], new, "gift")
    items = [(item["item_id"], item["price"], item["options"]["look"]) for item in record["items"]]
    assert items == [("blue", 12.5, "blue"), ("tin", 7.25, "tin")]
    assert (record["status"], history(record)[-1]) == ("pending (item modified)", ("refund", 0.25, "gift"))
    assert history(run(tools, MODIFY, "gifted", ["red"], ["blue"], "gift"))[-1] == ("payment", 2.5, "gift")
    assert balance(tools) == 22.75


@pytest.mark.parametrize("method", ["card", "spent"])
def test_a_return_goes_to_the_original_method_or_a_gift_card(tools, method):
    run(tools, RETURN, "delivered", ["red"], method)
    assert list(tools.store.changes().values()) == ["return requested", ["red"], method]


def test_an_exchange_allows_the_same_variant_and_moves_no_money(tools):
    run(tools, EXCHANGE, "delivered", ["red", "red"], ["red", "blue"], "gift")
    expected = ["exchange requested", ["red", "red"], ["blue", "red"], "gift", 2.5]
    assert list(tools.store.changes().values()) == expected


@given(st.integers(-999, 999), st.integers(-999, 999), st.integers(1, 999))
def test_the_calculator_does_arithmetic(a, b, c):
    assert calculate(f" {a} - {b} * (2.5 + {a}) / {c}") == round(a - b * (2.5 + a) / c, 2)


@pytest.mark.parametrize(
    "text",
    ["9**9**9", "1/0", "()", "...", "2(3)", "abs(1)", "7//2", "9" * 400, "(" * 240 + "1" + ")" * 240, ""],
)
def test_the_calculator_refuses_all_else(text):
    with pytest.raises(ToolError):
        calculate(text)


def test_facts_match_as_whole_words_and_numbers():
    assert mentions("It is $1,180.10.", "1180.1") and mentions("$60.00", "60") and mentions("In IL.", "il")
    assert not any(mentions(text, "10") for text in ("#W2107", "$4.10", "10.5", "100"))


def test_the_score_needs_the_state_the_facts_and_an_end(folder):
    cancel, find = (
        call(CANCEL["name"], **CANCEL["arguments"]),
        call("find_user_id_by_email", email=ADA["email"]),
    )

    def episode(*actions, **limits):
        return play(Retail, ScriptedPolicy(actions), {"data": folder, "check_assertions": False}, **limits)[0]

    right = episode(find, "Shall I cancel?", cancel, "You get $20.")
    assert right.reward.value == 1 and right.reward.metrics["unverified_writes"] == 0
    changes = [change for event in right.trace for change in event.changes]
    assert {"field": "orders/pending/status", "value": "cancelled"} in changes
    assert episode(cancel, "You get $20.").reward.metrics["unverified_writes"] == 1
    assert episode("You get $20.").reward.parts == {"ended": 1, "database": 0, "communicated": 1}
    assert episode(cancel, "Done.").reward.value == 0
    assert episode("Is $20 right?", cancel, max_turns=2).reward.value == 0
    assert episode(*[cancel] * 11, "You get $20.").reward.value == 0


@pytest.mark.parametrize(("verdict", "rate"), [("yes", 1), ("no", 0), ("perhaps", None)])
def test_a_judge_grades_assertions_and_a_model_plays_the_user(folder, verdict, rate):
    user = iter(["Cancel my mugs.", "###STOP###"])
    policy = ScriptedPolicy(["Hello!", call(CANCEL["name"], **CANCEL["arguments"]), "You get twenty."])
    options = {"data": folder, "customer": "model", "customer_model": "actor"}
    with chat_server(lambda body: completion(next(user) if body["model"] == "actor" else verdict)) as server:
        summary = evaluate(Retail, policy, options=options, judge=Endpoint("grader", server.url))
    assert summary.success_rate == rate and "not an official" in summary.notes[0]
    assert "You are Ada." in server.bodies[0]["messages"][0]["content"]


def criteria(**fields):
    return [TASK | {"evaluation_criteria": fields}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tasks.json", [TASK, {"id": "2"}], "tasks.json, row 2: user_scenario: Field required"),
        ("tasks.json", [TASK, TASK], "row 2: id: '1' is used twice"),
        ("tasks.json", [TASK | {"initial_state": {}}], "row 1: initial_state"),
        ("tasks.json", criteria(reward_basis=["ACTION"]), "evaluation_criteria.reward_basis.0"),
        ("tasks.json", criteria(actions=[CANCEL | {"name": "fly"}]), "actions.0.name: there is no tool"),
        ("tasks.json", criteria(actions=[CANCEL | {"arguments": {}}]), "actions.0.arguments: .*order_id"),
        ("db.json", SHOP | {"users": {"ada": ADA | {"email": 5}}}, "db.json: users.ada.email"),
        ("db.json", [SHOP, SHOP], "db.json must hold one JSON object"),
        ("split_tasks.json", {"train": ["9"], "test": []}, "train: no task has the id '9'"),
        ("split_tasks.json", {"train": [1], "test": [1]}, "in both train and test"),
    ],
)
def test_a_malformed_file_is_named_with_its_field(folder, name, content, message):
    (folder / name).write_text(json.dumps(content))
    with pytest.raises(OutriderError, match=message):
        read_domain(folder)


def test_with_no_judge_a_task_with_assertions_is_left_out_and_never_passes_unchecked(folder):
    plain = criteria(actions=[CANCEL])[0] | {"id": "2"}
    (folder / "tasks.json").write_text(json.dumps([TASK, plain]))
    policy = ScriptedPolicy([call(CANCEL["name"], **CANCEL["arguments"]), "Delivery takes 20 days."])
    summary = evaluate(Retail, policy, options={"data": folder, "all_tasks": True})
    assert summary.episodes == 1 and "1 of the 2 tasks are left out" in " ".join(summary.notes)


def test_a_reference_write_with_a_mistyped_id_is_noted(folder):
    def notes():
        options = {"data": folder, "check_assertions": False}
        return evaluate(Retail, ScriptedPolicy(["Goodbye."]), options=options).notes

    assert not any("reference write" in note for note in notes())
    mistyped = CANCEL | {"arguments": CANCEL["arguments"] | {"order_id": "Pending "}}
    (folder / "tasks.json").write_text(json.dumps(criteria(actions=[mistyped])))
    assert "The tools refuse a reference write, so the target lacks it, in these tasks: 1." in notes()


def test_files_read_the_same_however_they_were_saved(folder):
    plain = read_domain(folder)
    for name, content in FILES.items():
        (folder / name).unlink()
        with pytest.raises(OutriderError, match=f"there is no .*{name}"):
            read_domain(folder)
        text = json.dumps(content, indent=1).replace("\n", "\r\n\r\n")
        (folder / f"{name}.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    assert read_domain(folder) == plain


@given(st.lists(st.booleans(), min_size=1, max_size=6))
def test_pass_all_k_is_the_share_of_subsets_with_no_failure(samples):
    summary = summarise(Episode(task_id="1", reward=Reward(value=0, success=success)) for success in samples)
    assert len(samples) in summary.pass_all_k
    for k, rate in summary.pass_all_k.items():
        assert rate == pytest.approx(fmean(map(all, combinations(samples, k))))


@pytest.mark.skipif(not TAU2.is_dir(), reason="OUTRIDER_DATA has no tau2-retail")
def test_the_real_reference_actions_replay():
    domain = read_domain(TAU2)
    assert {split: len(ids) for split, ids in domain.splits.items()} == {"train": 60, "dev": 14, "test": 40}
    replays = {
        id: replay(domain.database, task.evaluation_criteria.actions) for id, task in domain.tasks.items()
    }
    refused = [id for id, result in replays.items() for action, _ in result.refused if action.name in WRITES]
    assert (len(replays), refused) == (114, ["64", "105"])
    # Ten have no write, and task 105's only write is refused.
    assert sum(not result.changes for result in replays.values()) == 11
