"""Confidence intervals for the shares that quotas limit: from error rates, and from audits by random sample."""
