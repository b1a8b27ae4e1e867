"""What a traced child runs. These load in the user's own Python, so they import little."""
