"""All that needs torch. Nothing here is imported before the caller has imported torch."""
