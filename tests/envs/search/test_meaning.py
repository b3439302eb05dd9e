"""Negation, hedging, abstention and prose, as people and models word them."""

import pytest

from outrider.corpus.questions.rows import parse_row
from outrider.envs.math.grading import final_answer
from outrider.envs.search import parse_answer
from outrider.envs.search.grading import copy_answer, is_right
from outrider.envs.search.reward import declines

ROOF = "Who repairs the roof?", "The tenant must repair the roof."
FAILOVER = "How do I promote a standby?", "Run pg_ctl promote or call pg_promote()"
SUBLET = "May the tenant sublet?"
NOTICE = "How much notice is needed?", "30 days"


def right(question, reference, reply, passage="", **cells):
    asked = parse_row({"question": question, "answer": reference, **cells}, "row", loose_quotes=True)
    answer = parse_answer(f"{reply} [d1:2]")
    return not declines(asked, answer) and is_right(asked, answer.text, passage)


# fmt: off
CASES = [
    (*ROOF,
     ["The tenant must repair the roof", "The tenant repairs it.", "The tenant",
      "Tenant shall repair the roof."],
     ["The landlord repairs it", "", "The tenant must not repair the roof.", "The tenant needn't repair it",
      "The tenant may repair the roof.", "The tenant or the landlord must repair the roof.", "The roof",
      "The tenant must repair the roof. Actually the landlord must.", "Maybe the tenant must repair the roof",
      "It is false that the tenant must repair the roof.", "No, the tenant", "Anyone but the tenant"]),
    ("Who pays the landlord?", "The tenant pays the landlord each month.",
     ["The tenant, each month"], ["The landlord pays the tenant each month.", "The tenant pays each year"]),
    ("What if rent is late?", "The tenant cannot renew for thirty (30) days.",
     ["The tenant may not renew for 30 days"], ["The tenant can renew for 30 days",
      "The tenant can't renew for 3 days"]),
    (SUBLET, "No, the tenant may not sublet without the landlord's written consent.",
     ["No", "The tenant cannot sublet without the landlord's written consent"],
     ["Yes", "No information available", "The tenant may sublet without the landlord's written consent"]),
    (*FAILOVER,
     ["Run pg_ctl promote", "Use `pg_promote()`.", "run pg_ctl promote, or call pg_promote()"],
     ["Run pg_ctl stop", "Do not run pg_ctl promote", "Run pg_ctl"]),
    (SUBLET, "no",
     ["No, we do not have any right to sublet", "No it may not", "**No** - clause 4 forbids it",
      "Not allowed", "No, the tenant may not sublet.", "No, we cannot tell anyone to move in",
      "The answer is no.", "No, only the landlord may", "No, the lease does not mention any such right"],
     ["No information available", "No idea", "No data", "No mention of subletting", "No consent is needed",
      "No one knows", "No restriction applies", "“No tenant is barred from subletting.”", "No, I don't know",
      "No, the tenant may sublet.", "No, it can", "No?", "No, probably", "No-fault", "No. 5", "Not no"]),
    (SUBLET, "yes",
     ["Yes, it may", "Yes, but not without consent", "Yes, the tenant may sublet", "Yes, it may be sublet"],
     ["Yes, it may not.", "Yes, the tenant cannot sublet", "Yes, or maybe not", "Yes, but I am not sure",
      "Yes and no"]),
    (*NOTICE,
     ["30 days, not 60", "No later than 30 days", "It shall not exceed 30 days", "at least 30 days",
      "The tenant may not leave without 30 days' notice", "Not rent but 30 days",
      "30 days. The lease does not specify the form.", "No refund is given after 30 days",
      "It may be ended on 30 days' notice"],
     ["anything but 30 days", "Any period other than 30 days", "It is definitely not exactly 30 days",
      "30 days is wrong", "I don't think it is 30 days", "It isn't 30 days", "more than 30 days",
      "less than thirty days", "60 days, not 30 days", "maybe 30 days", "30 days?",
      "30 days, but I'm not sure", "It is no longer 30 days", "30 days is not required",
      "It is not, in fact, 30 days", "not within 30 days", "It is false that it is 30 days",
      "30 days' notice or none", "The lease does not require 30 days", "It could be 30 days",
      "30 days, not 30 days"]),
    ("When was it signed?", "2019-03-04", ["On March 4, 2019"], ["Before March 4, 2019",
     "Any day except 4 March 2019"]),
    ("Which law governs?", "Ohio", ["Ohio, not Texas"], ["anything but Ohio", "Texas, not Ohio", "Ohio?",
     "Ohio, not really"]),
    ("Who signed?", "Ann Lee and Bo Ray", ["Bo Ray and Ann Lee"], ["Ann Lee", "Ann Lee or Bo Ray"]),
    ("What is the dose?", "50 µg", ["50µg", "50 μg"], ["50 g", "50 mg"]),
    ("How many?", "106", ["106"], ["10⁶"]),
    ("Which range?", "pH < 7", ["pH<7"], ["pH > 7"]),
    ("Is flood damage covered?", "Not covered", ["No", "Not covered"], ["Yes", "I don't know"]),
    ("How often?", ["annually", "12 months", "each year"],
     ["Annually", "one year", "each year"], ["monthly", "annually or monthly", "not each year"]),
    (SUBLET, "no", ["No subletting allowed", "No, it is prohibited"],
     ["No, the documents don't say", "No, it is allowed"]),
    (*NOTICE, ["~~60 days~~ 30 days"], ["~~30 days~~", "without 30 days' notice",
     "30 days no longer applies"]),
    (*NOTICE,
     ["A tenant who does not renew must give 30 days' notice", "30 days. Would you like more detail?",
      "30 days (see page 3)", "Clause 4 gives 14 days for repairs.\n\n**Answer:** 30 days",
      "Not in excess of 30 days"],
     ["It was 30 days, but that clause was repealed", "Contrary to the 30 days you mention, none",
      "Typically 30 days, but the lease doesn't say", "The lease doesn't say, but it's usually 30 days",
      "I'd assume 30 days", "30 days cannot be right", "The 30 days' notice requirement was waived",
      "30 days (unconfirmed)", "in excess of 30 days", "30 days is too short", "30 days, if I recall",
      "I can't say if one must give 30 days", "Hm.\nAnswer: 60 days\nAnswer: 30 days"]),
    ("What is the deposit?", "$900", ["$900"], ["$900 is the rent, not the deposit"]),
    ("Which law governs the lease?", "Ohio", ["This lease is governed by Ohio law"], ["Ohio. This"]),
    ("Which fee was waived?", "$50", ["The $50 fee was waived"], []),
    ("Who is the CEO of Acme?", "Ann Lee",
     ["Ann Lee is the CEO of Acme.", "Acme's CEO is Ann Lee", "It's Ann Lee",
      "Based on the documents, the answer is Ann Lee."],
     ["The CEO of Ann Lee is Acme", "Acme is the CEO of Ann Lee", "Ann Lee is not the CEO", "Ann Lee, Acme"]),
    (*ROOF, ["According to the lease, the tenant must repair the roof."], []),
    (SUBLET, "no",
     ["The tenant cannot sublet.", "Subletting is not allowed.", "Based on the lease, no.",
      "No\nSubletting is prohibited"],
     ["No, subletting is allowed.", "No, there is no restriction on subletting", "The landlord cannot sublet",
      "No, the tenant can sublet freely.", "The tenant need not sublet", "The tenant cannot not sublet"]),
    ("Can the tenant keep pets?", "yes", ["The tenant can keep pets.", "Pets are allowed"],
     ["Yes, pets are prohibited", "Can the tenant keep pets", "The tenant must keep pets", "It is allowed"]),
    ("Can I be fined for smoking?", "yes", ["Yes, smoking is prohibited"], []),
]
ABSTENTIONS = [
    "No information available", "There is no information about a deposit in the lease.", "Not in the manual",
    "The contract does not specify this.", "Not specified in the lease", "N/A", "It is unclear.",
    "I can't say.", "I don't have enough information to answer.",
    "The provided documents do not contain any information on that.",
    "Based on the passages, the deposit is not mentioned.", "Sorry, I have no idea",
    "The lease is silent on pets", "This cannot be determined from the context",
    "No relevant information was found.", "No, I could not find it",
    "I searched the lease but could not find it", "Not covered in the manual", "We couldn't find an answer",
    "The answer to given question is not present in context", "I'm unable to answer that question",
    "No mention of it", "There's nothing in the lease about pets.", "None of the documents mention it.",
    "I have no way of knowing.", "That information isn't available.", "No such clause exists in the lease.",
    "The search returned no results.", "The context doesn't provide the salary.",
    "The agreement does not appear to specify a law.", "I do not see a clause on that.",
    "No relevant documents were found.", "The salary is not disclosed in the report.",
    "I'm not aware of any such clause.", "The manual does not explain how to do this.",
]
ANSWERS = [
    "No, we do not have any right to sublet", "We do not have the right to sublet",
    "No information may be disclosed", "Unknown persons may not enter", "We cannot tell third parties",
    "30 days, if not specified", "Not in winter", "The deposit is $900, but I'm not sure",
    "Ohio, though I am not certain", "No information about staff may be shared",
    "30 days. The lease does not specify the form.", "Not covered by the warranty",
    "Parking is not available", "If the term is not specified, it is one year", "Losses, known or unknown",
    "Pets are not allowed in the lease", "We do not provide customer data to third parties.",
    "Tips are not included in the contract price.", "The policy does not cover floods.",
    "Nothing in this agreement limits liability for fraud",
]
# fmt: on


@pytest.mark.parametrize(
    ("question", "reference", "good", "bad"), CASES, ids=[str(case[1])[:20] for case in CASES]
)
def test_an_answer_is_graded_by_what_it_says(question, reference, good, bad):
    assert [reply for reply in [*good, *bad] if right(question, reference, reply)] == good


@pytest.mark.parametrize("citation", ["", " [d1:2]"])
def test_abstaining_is_told_from_answering(citation):
    assert [
        text for text in [*ABSTENTIONS, *ANSWERS] if parse_answer(text + citation).abstained
    ] == ABSTENTIONS


def test_a_quotation_is_right_prose_if_it_states_the_reference():
    duty, other = "The tenant shall at once repair the roof.", "The landlord paints the door."
    passage = f"The tenant pays rent. {other} {duty} " + "The keeper oils the gate. " * 30
    assert right(*ROOF, f"“{other} {duty}”", passage)
    assert not right(*ROOF, f"“The tenant pays rent. {other}”", passage)
    assert not right(*ROOF, f"“{duty} That was struck out.”", passage)
    assert not right(*ROOF, f"“{passage}”", passage)
    assert not right(*ROOF, "“The tenant must not repair the roof.”", "The tenant must not repair the roof.")


def test_a_no_about_the_documents_abstains():
    question = parse_row({"question": "Does it mention pets?", "kind": "absent"}, "row")
    assert declines(question, parse_answer("No, they are not mentioned."))
    assert not declines(question, parse_answer("No, pets are barred [d1:2]"))


def test_a_sum_that_is_denied_is_not_given():
    assert final_answer("She has 5 more than him") == "5"
    assert "5" not in map(
        final_answer, ["The answer is anything but 5", "It is more than 5", "Maybe it is 5"]
    )


def test_a_comparison_that_the_evidence_makes_is_right():
    assert right(*NOTICE, "more than 30 days", evidence="on more than 30 days' notice")


def test_any_right_answer_is_copied():
    question = parse_row({"question": "How often?", "answer": ["annually", "1 year"]}, "row")
    assert copy_answer(question, "every twelve (12) months") == "twelve (12) months"


@pytest.mark.parametrize("piece", ["not ", "i ", "no ", "the a ", ", not 1", "30 days ", "based on "])
def test_a_runaway_reply_is_wrong(piece):
    assert not any(right(*case[:2], f"x {piece * 2000} or y") for case in (ROOF, NOTICE, (SUBLET, "no")))
