"""Files on this machine: reading text, writing atomically, and identifying model folders."""
