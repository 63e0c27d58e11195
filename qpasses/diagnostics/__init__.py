"""Reports on a program: what will not run, where accuracy is lost, and what each pass costs."""
