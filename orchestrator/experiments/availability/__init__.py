"""Days to years of failures and repairs for one job."""
