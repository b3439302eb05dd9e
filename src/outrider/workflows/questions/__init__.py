"""Write questions about an index, for users who have few labels or none."""

from outrider.workflows.questions.writing import DEFAULT_COUNT, QuestionsReport, write_questions

__all__ = ["DEFAULT_COUNT", "QuestionsReport", "write_questions"]
