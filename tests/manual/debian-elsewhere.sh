#!/bin/sh
# The second story for debian.sh's guest, as root: nothing is in its usual place. Each server takes one `enable`.
set -eu
SSH=scm@localhost:repo.git
NGINX=http://bob:secret@localhost/code/repo.git
GITEA=http://alice:secret-123@localhost:8081/alice/repo.git
# shellcheck source=tests/manual/debian-lib.sh
. ./debian-lib.sh

# converse ANSWERS SERVER: in a terminal
converse() {
    printf '%b' "$1" | script -qec "git-throttle enable $2" /dev/null >said || { cat said; fail "enable $2"; }
    grep -E 'Protected:|Left to do|\?' said
    grep -q 'Protected:' said
}

set_up_servers() {
    git init -q -b main work
    git -C work -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m first

    useradd -m -d /srv/scm -p '*' -s /bin/bash scm
    install -d -o scm /srv/scm/.ssh
    for key in runner-1 runner-2; do
        ssh-keygen -q -t ed25519 -N '' -C $key -f .ssh/$key
        # shellcheck disable=SC2016 # for the login's shell
        printf 'restrict,command="/usr/bin/git-shell -c \\"$SSH_ORIGINAL_COMMAND\\"" %s\n' "$(cat .ssh/$key.pub)"
    done >/srv/scm/.ssh/authorized_keys
    printf '%s\n' 'StrictHostKeyChecking no' 'LogLevel ERROR' >.ssh/config
    git clone -q --bare work /srv/scm/repo.git
    chown -R scm: /srv/scm

    git clone -q --bare work /srv/code/repo.git
    chown -R www-data: /srv/code
    echo 'bob:{PLAIN}secret' >/etc/nginx/users
    cat >/etc/nginx/sites-available/default <<'END'
server {
    listen 80;
    location ~ ^/code(/.*) {
        auth_basic code;
        auth_basic_user_file users;
        include fastcgi_params;
        fastcgi_param SCRIPT_FILENAME /usr/lib/git-core/git-http-backend;
        fastcgi_param GIT_PROJECT_ROOT /srv/code;
        fastcgi_param GIT_HTTP_EXPORT_ALL "";
        fastcgi_param PATH_INFO $1;
        fastcgi_pass unix:/run/fcgiwrap.socket;
    }
}
server {
    listen 8081;
    location / {
        proxy_pass http://127.0.0.1:3000;
    }
}
END
    systemctl reload nginx

    useradd -r -m -d /opt/forge -p '*' -s /bin/sh forge
    install gitea /opt/forge
    mkdir -p /opt/forge/custom/conf
    printf '%s\n' 'RUN_USER = forge' '[server]' 'HTTP_ADDR = 127.0.0.1' 'OFFLINE_MODE = true' '[database]' 'DB_TYPE = sqlite3' \
        '[security]' 'INSTALL_LOCK = true' '[cron.update_checker]' 'ENABLED = false' >/opt/forge/custom/conf/app.ini
    chown -R forge: /opt/forge
    su - forge -c './gitea migrate && ./gitea admin user create --username alice --password secret-123 --email a@example.com \
        --must-change-password=false' >/dev/null
    printf '%s\n' '[Service]' User=forge WorkingDirectory=/opt/forge 'ExecStart=/opt/forge/gitea web' >/etc/systemd/system/code.service
    systemctl start code
    await curl -fsS localhost:3000
    api user/repos '{"name":"repo","private":true}'
    git -C work push -q $GITEA main

    dpkg -i first.deb >/dev/null
    git-throttle enable
    [ "$(git-throttle enable | grep -c 'NOT protected')" = 3 ]
}

protect_logins() {
    converse 'y\nn\ny\n' ssh
    for key in runner-1 runner-2; do is_held git -c "core.sshCommand=ssh -i .ssh/$key" clone -q $SSH clone; done
    is_held git -C work -c "core.sshCommand=ssh -i $PWD/.ssh/runner-1" push -q $SSH main:new
    says runner-2 git-throttle report --list
}

protect_nginx() {
    # It waits while the operator makes the one edit that it asks for.
    mkfifo answers
    script -qec 'git-throttle enable nginx' /dev/null <answers >said &
    exec 3>answers
    echo y >&3
    await grep -q 'Enter' said
    sed -i 's|fastcgi_param SCRIPT_FILENAME.*|include /etc/nginx/snippets/git-throttle-backend.conf;|' /etc/nginx/sites-available/default
    printf 'y\ny\n' >&3
    wait $! || { cat said; fail 'enable nginx'; }
    exec 3>&-
    grep 'Protected:' said
    is_held git clone -q $NGINX clone
    says 401 curl -si localhost/code/repo.git/info/refs
}

protect_gitea() {
    converse 'y\ny\n' gitea
    grep -q 'proxy_read_timeout 330s' said
    is_held git clone -q $GITEA clone
    sed -i 's|proxy_pass .*|& proxy_read_timeout 330s;|' /etc/nginx/sites-available/default
    systemctl reload nginx
    await git-throttle doctor
    git-throttle report --list
    [ "$(git-throttle metrics | grep -c '^git_throttle_protected.* 1')" = 3 ]
}

tell "$@"
