#!/bin/sh
# Makes git-shell the login shell of the account `git`, with the shims in its way. Run as root.
usermod --shell /usr/local/libexec/git-throttle/git-shell git
