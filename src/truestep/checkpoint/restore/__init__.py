"""One module for each kind of entry. Each checks a saved entry and adds its work to the plan."""
