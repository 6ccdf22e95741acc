"""`ssd-qualify publish`: puts a bundle on the kernel hub, with the runs that vouch for it."""
