"""What the aggregator and the sites say to each other, as typed values."""
