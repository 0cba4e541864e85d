#!/bin/sh
# The third story for debian.sh's guest, as root: SELinux is enforcing, with Debian's policy.
set -eu
SSH=git@localhost:repo.git
APACHE=http://localhost:8080/git/repo.git
# shellcheck source=tests/manual/debian-lib.sh
. ./debian-lib.sh

our_modules() {
    semodule --list-modules | grep git_throttle | xargs
}

is_denied_nothing() {
    if journalctl -b | grep -E 'avc: .*(scontext=[a-z_:]*httpd_t|tcontext=[a-z_:]*git_throttle_t)'; then fail 'SELinux has denied that'; fi
}

set_up_servers() {
    [ "$(getenforce)" = Enforcing ]
    sysctl -qw kernel.printk_ratelimit=0
    make_work
    ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519
    printf '%s\n' 'StrictHostKeyChecking no' 'LogLevel ERROR' >.ssh/config
    useradd -m -p '*' -s /bin/bash git
    install -D -o git .ssh/id_ed25519.pub /home/git/.ssh/authorized_keys
    git clone -q --bare --no-local work /home/git/repo.git
    chown -R git: /home/git
    restorecon -R /home/git

    git clone -q --bare --no-local work /var/www/git/repo.git
    chown -R www-data: /var/www/git
    a2enmod -q cgid >/dev/null
    printf '%s\n' 'ScriptAlias /git/ /usr/lib/git-core/git-http-backend/' 'SetEnv GIT_PROJECT_ROOT /var/www/git' \
        'SetEnv GIT_HTTP_EXPORT_ALL' 'CGIDScriptTimeout 930' '<Directory /usr/lib/git-core>' 'Options +ExecCGI +FollowSymLinks' \
        'Require all granted' '</Directory>' >/etc/apache2/conf-enabled/git.conf
    # What Apache needs to serve plain git.
    printf '%s\n' '(allow httpd_t httpd_sys_content_t (file (map)))' >plain_git.cil
    semodule --install plain_git.cil
    systemctl restart apache2
    says httpd_t ps -Z -C apache2
    git clone -q $APACHE clone
    rm -rf clone
    dpkg -i first.deb >/dev/null
}

# A login is not confined, so the policy stays as it is.
protect_logins() {
    protect ssh
    [ -z "$(our_modules)" ]
    queues_and_is_cached $SSH
}

protect_apache() {
    mv /usr/sbin/semodule .
    says 'nothing was changed, since this needs semodule' git-throttle enable apache --yes
    mv semodule /usr/sbin
    says /usr/libexec/git-throttle git-throttle enable apache --yes
    sed -i 's|/usr/lib/git-core|/usr/libexec/git-throttle|' /etc/apache2/conf-enabled/git.conf
    protect apache
    [ "$(our_modules)" = 'git_throttle git_throttle_apache' ]
    queues_and_is_cached $APACHE
    is_well
    is_denied_nothing

    chcon -t var_run_t /run/git-throttle
    says 'apache as www-data is not protected: SELinux denies httpd_t' git-throttle doctor
    protect apache
}

after_a_boot() {
    is_well
    for url in $SSH $APACHE; do queues_and_is_cached "$url"; done
    is_denied_nothing
    [ -z "$(restorecon -nvR /run/git-throttle /var/*/git-throttle /etc/git-throttle)" ]
}

purge() {
    sed -i 's|/usr/libexec/git-throttle|/usr/lib/git-core|' /etc/apache2/conf-enabled/git.conf
    git-throttle disable --yes
    [ -z "$(our_modules)" ]
    says var_lib_t ls -dZ /var/lib/git-throttle
    dpkg --purge git-throttle >/dev/null
    for url in $SSH $APACHE; do git ls-remote "$url" >/dev/null; done
}

tell "$@"
