"""The study of how a model computes verbal confidence, built on the public interface."""
