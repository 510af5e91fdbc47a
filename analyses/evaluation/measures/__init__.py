"""The sums behind the metrics of classes and numbers. Each is a function of how often each unit was drawn."""
