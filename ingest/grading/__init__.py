"""Files of questions, and the grading of responses to them."""
