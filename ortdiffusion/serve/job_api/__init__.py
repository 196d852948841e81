"""Our own routes, which the page uses: jobs with progress, and what each model offers."""
