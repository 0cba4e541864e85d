#!/bin/sh
# Makes git-shell the login shell of the account `git`, with the shims in its way. Run as root.
# Its keys can then read and write all its repositories, even if its shell was nologin. Not for gitolite or Gitea.
# Apply sshd-startups.conf too.
usermod --shell /usr/local/libexec/git-throttle/git-shell git
