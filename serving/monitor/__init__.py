"""What operators read: the `/monitor` routes and the inspector. It runs in the replica."""
