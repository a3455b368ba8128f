"""The orders workload on other tools, each used as a competent user would."""
