"""Real nodes under real faults. The tests assert what is lost, doubled or early, and never how late."""
