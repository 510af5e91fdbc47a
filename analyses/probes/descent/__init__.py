"""Training by gradient descent, for the families that have no closed form."""
