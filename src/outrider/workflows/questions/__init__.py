"""Write questions about an index, or find their evidence, for users who have few labels or none."""

from outrider.workflows.questions.locating import LocateReport, locate_evidence
from outrider.workflows.questions.writing import DEFAULT_COUNT, QuestionsReport, write_questions

__all__ = ["DEFAULT_COUNT", "LocateReport", "QuestionsReport", "locate_evidence", "write_questions"]
