#!/bin/sh
# Runs cgit under a ticket. Install it as /usr/local/bin/throttled-cgit, with mode 755, and have the web server run that
# in place of cgit.cgi; cgit.nginx.conf shows how. For gitweb, name /usr/share/gitweb/gitweb.cgi here.
exec /usr/local/bin/git-throttle cgi -- /usr/lib/cgit/cgit.cgi
