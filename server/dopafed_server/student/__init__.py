"""From noisy votes to a student. Nothing here touches a hospital, so none of it costs privacy."""
