"""The sentences of the fictional contracts, and the questions that are asked about them.

`{a}` is the party that provides, `{b}` the one that pays, `{value}` the answer and `{contract}` its name.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Clause:
    """One of `phrasings` is the evidence. `asides` surround it, and some hold a misleading value."""

    topic: str
    kind: str
    headings: tuple[str, ...]
    phrasings: tuple[str, ...]
    asides: tuple[str, ...]
    wordings: tuple[str, ...]
    values: tuple[str, ...] = ("",)


# fmt: off
ASKED = (
    Clause(
        "governing law", "text", ("Governing Law", "Applicable Law", "Law"),
        (
            "This agreement is governed by the laws of {value}.",
            "The laws of {value} govern this agreement and any claim under it.",
            "This agreement shall be construed under the laws of {value}, whatever its conflict rules say.",
        ),
        (
            "No treaty on the sale of goods applies.",
            "Either party may still seek urgent relief from any court that can grant it.",
            "The English text prevails over any translation.",
        ),
        ("Which law governs {contract}?", "Under whose laws is {contract} read?"),
        (
            "Ontario", "New York", "Scotland", "Singapore", "Oregon", "Ireland", "New Zealand", "Texas",
            "Norway", "Vermont", "West Virginia", "Virginia", "Portugal", "Alberta", "Japan", "Colorado",
        ),
    ),
    Clause(
        "start date", "date", ("Commencement", "Start of the Term", "Term"),
        (
            "This agreement takes effect on {value}.",
            "The term begins on {value}, when this agreement takes effect.",
            "The {a} shall start work on {value}, on which date the term begins.",
        ),
        (
            "Work done earlier is at the risk of the {a}.",
            "The parties shall meet once a year to review their arrangements.",
            "Any extension must be agreed in writing.",
        ),
        ("When does {contract} start?", "On what date does {contract} come into force?"),
    ),
    Clause(
        "payment term", "duration", ("Payment", "Invoices", "Charges"),
        (
            "The {b} shall pay each invoice within {value} of receiving it.",
            "Each invoice falls due {value} after its date, and the {b} shall pay it in full.",
            "The {b} has {value} in which to pay a correct invoice.",
        ),
        (
            "A query about an invoice must be raised within 5 days.",
            "Prices exclude sales taxes, which are shown separately.",
            "All sums are sent by bank transfer, without set-off.",
        ),
        ("How long is the payment period in {contract}?", "How soon are bills due in {contract}?"),
        ("14 days", "thirty (30) days", "45 days", "sixty (60) days", "21 days", "90 days", "10 days"),
    ),
    Clause(
        "notice period", "duration", ("Termination", "Ending this Agreement", "Early Exit"),
        (
            "Either party may terminate this agreement without cause by giving {value} of written notice.",
            "A party may terminate for any reason on written notice of {value}.",
            "The {b} may terminate without cause, if it gives the {a} written notice {value} ahead.",
        ),
        (
            "A serious breach that is not mended within 20 days ends the agreement at once.",
            "Rights that have already arisen are not affected.",
            "On leaving, each party shall return the property of the other.",
        ),
        ("How much notice is needed to end {contract}?", "What warning is due before leaving {contract}?"),
        ("one (1) month", "2 months", "three (3) months", "6 months", "120 days", "8 weeks", "75 days"),
    ),
    Clause(
        "liability cap", "number", ("Liability", "Limits on Claims", "Risk"),
        (
            "The total liability of the {a} shall not exceed {value}.",
            "The liability of each party is limited to {value} in total.",
            "Neither party's total liability for all claims together may exceed {value}.",
        ),
        (
            "No claim may be brought for less than $500.",
            "Nothing here excuses fraud or personal injury.",
            "Lost profits and lost goodwill cannot be recovered.",
        ),
        ("What is the cap on liability in {contract}?", "How much can a party owe at most in {contract}?"),
        ("$50,000", "$75,000", "$120,000", "$250,000", "$400,000", "$650,000", "$900,000", "$1,500,000"),
    ),
    Clause(
        "subcontracting", "yesno", ("Subcontractors", "Delegation", "Personnel"),
        (
            "The {a} {value} subcontract its duties.",
            "The {a} {value} subcontract any part of the work to another firm.",
        ),
        (
            "Staff on site shall follow the safety rules of the {b}.",
            "The {a} answers for the conduct of everyone that it sends.",
            "Neither party shall poach the employees of the other.",
        ),
        ("Is subcontracting allowed under {contract}?", "Can work in {contract} go to another firm?"),
        ("may", "must not"),
    ),
    Clause(
        "confidentiality", "passage", ("Confidentiality", "Private Information", "Non-Disclosure"),
        (
            "Each party shall keep the other's confidential information secret and disclose it to no one.",
            "Neither party may disclose confidential information that it learns from the other.",
            "The {a} shall hold all information of the {b} in confidence and shall not disclose it.",
        ),
        (
            "This does not cover what is already public.",
            "A court order overrides this duty, but only as far as it requires.",
            "Copies shall be destroyed on request.",
        ),
        ("Which clause of {contract} protects secrets?", "Find the duty of confidence in {contract}."),
    ),
    Clause(
        "insurance", "passage", ("Insurance", "Cover", "Policies"),
        (
            "The {a} shall maintain insurance with a reputable insurer throughout the term.",
            "Each party shall carry insurance against public liability, and maintain it at its own cost.",
            "The {a} must maintain insurance for its staff, vehicles and equipment.",
        ),
        (
            "A certificate shall be produced on request.",
            "Any excess is borne by the party that holds the policy.",
            "A lapse must be reported within 3 days.",
        ),
        ("Which clause of {contract} requires insurance?", "Where does {contract} demand insurance cover?"),
    ),
)

PREAMBLES = (
    "{first} (the {a}) and {second} (the {b}) signed this {title} on {value}.",
    "This {title} was signed on {value} by {first} (the {a}) and {second} (the {b}).",
)
PURPOSE = "The {a} will provide {subject} to the {b} on the terms below."
SIGNING_WORDINGS = ("When was {contract} signed?", "What is the signing date of {contract}?")
LINK_HEADING = "Companion Contract"
LINKS = (
    "This agreement is a companion to {contract}.",
    "The companion of this agreement is {contract}.",
    "It is to be performed together with its companion, {contract}.",
)
LINK_ASIDE = "A breach of one is no breach of the other, and neither party may set off sums between the two."
LINKED = "the companion of {contract}"
MEDIATOR_TOPIC, MEDIATOR_HEADING = "mediator", "Disputes"
MEDIATOR_CLAUSES = (
    "A dispute goes first to mediation by {firm}. The parties share the cost equally.",
    "The parties appoint {firm} as mediator of any dispute. Neither may sue until mediation has failed.",
)
MEDIATOR_PROFILE = "{firm} is a firm of mediators with its seat in {city}. It was founded in {year}."
MEDIATOR_WORDINGS = {
    "city": ("In which city is the mediator of {contract} based?", "Where is the mediator of {contract}?"),
    "year": ("In which year was the mediator of {contract} founded?",),
}
MEDIATOR_NAMES = ("Ash", "Black", "Cold", "Fair", "Hart", "Mill", "North", "Stan", "Wester", "Wood")
MEDIATOR_ENDS = ("bury", "combe", "dale", "field", "ham", "stow", "thorpe", "wick")
CITIES = ("Lisbon", "Oslo", "Geneva", "Dublin", "Vienna", "Toronto", "Nairobi", "Osaka", "Lima", "Turin")
CASUAL = (
    "what law applies to the {0} {1} deal",
    "when do invoices have to be paid under our {1} contract?",
    "max liability, {0} and {1}?",
)
UNANSWERABLE = ("which law governs the thornwick lease?", "What is a good recipe for pancakes?")

UNASKED = {
    "Notices": (
        "A notice must be in writing and sent to the registered office of the other party.",
        "It counts as received 2 days after posting.",
        "Everyday messages about the work may go by e-mail.",
    ),
    "Compliance": (
        "Each party shall obey the laws of every place in which it works.",
        "The {a} shall hold the permits that its trade requires.",
        "Neither party shall offer or accept a bribe.",
    ),
    "Late Sums": (
        "Overdue sums bear interest at 4% a year.",
        "The {a} may suspend work if a sum is more than 50 days late.",
        "Work resumes when the arrears are cleared.",
    ),
    "Events Beyond Control": (
        "Neither party is liable for delay caused by flood, fire, strike or war.",
        "The party affected shall tell the other promptly.",
        "If the delay lasts 4 months, the parties shall discuss new terms in good faith.",
    ),
    "Records": (
        "The {a} shall keep accurate records of its work for 7 years.",
        "The {b} may inspect them during office hours.",
        "An overcharge found in this way shall be repaid.",
    ),
    "Quality": (
        "The {a} shall work with reasonable skill and care.",
        "Defects reported within 12 months are put right free of charge.",
        "Fair wear and misuse are not defects.",
    ),
    "Ownership": (
        "Each party keeps the designs, marks and know-how that it had before the start date.",
        "Reports prepared for the {b} become its property once paid for.",
        "No other licence is granted.",
    ),
    "Whole Agreement": (
        "This document replaces all earlier offers and understandings.",
        "A change takes effect only when both parties have signed it.",
        "If one clause is found invalid, the others stand.",
    ),
}

# A title, its two roles, and what is provided.
DEALS = (
    ("Supply Agreement", "Supplier", "Buyer", "spare parts and raw materials"),
    ("Services Agreement", "Provider", "Client", "bookkeeping and payroll services"),
    ("Maintenance Agreement", "Contractor", "Owner", "upkeep of plant and machinery"),
    ("Hosting Agreement", "Host", "Customer", "servers, storage and support"),
    ("Haulage Agreement", "Carrier", "Shipper", "road transport between depots"),
    ("Catering Agreement", "Caterer", "Client", "meals for staff and visitors"),
    ("Consulting Agreement", "Consultant", "Company", "advice on products and markets"),
)
NAME_STARTS = (
    "Alder", "Bram", "Cinder", "Dun", "Ember", "Fen", "Gorse", "Harrow", "Isle", "Juni", "Kestrel", "Lark",
    "Marl", "Nettle", "Otter", "Pebble", "Quill", "Rush", "Sedge", "Teasel",
)
NAME_ENDS = ("vane", "mere", "forge", "spire", "loom", "reach", "drift", "glen")
TRADES = ("Foods", "Systems", "Freight", "Textiles", "Labs", "Energy", "Marine", "Optics", "Works", "Media")
FORMS = ("Ltd", "Inc", "LLC", "Corp")
# fmt: on
