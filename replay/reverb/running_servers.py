from .hosts import RunningServers as RunningServers
