"""Forward passes: what to compute, and the two engines that compute it."""
