"""Write questions about an index, or find their evidence, for users who have few labels or none."""

from outrider.search.questions.locating import LocateReport, locate_evidence
from outrider.search.questions.writing import DEFAULT_COUNT, QuestionsReport, write_questions

__all__ = ["DEFAULT_COUNT", "LocateReport", "QuestionsReport", "locate_evidence", "write_questions"]
