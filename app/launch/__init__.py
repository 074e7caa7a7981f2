"""Starting, updating and stopping the application on Ray Serve."""
