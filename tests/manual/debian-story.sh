#!/bin/sh
# The chapters that debian.sh runs in its guest, as root. Each argument names one.
set -eu
SSH=git@localhost:repo.git
GITOLITE=gitolite3@localhost:testing
NGINX=http://localhost/git/repo.git
APACHE=http://localhost:8080/git/repo.git
GITEA=http://alice:secret-123@localhost:3000/alice/repo.git
GITEA_SSH=gitea@localhost:alice/repo.git
ALL="$SSH $GITOLITE $NGINX $APACHE $GITEA $GITEA_SSH"
# What distributions' units for web servers and forges have in common.
HARDENING='NoNewPrivileges=yes PrivateTmp=yes PrivateDevices=yes PrivateMounts=yes ProtectHome=yes ProtectClock=yes ProtectHostname=yes
    ProtectControlGroups=yes ProtectKernelLogs=yes ProtectKernelModules=yes ProtectKernelTunables=yes KeyringMode=private LockPersonality=yes
    MemoryDenyWriteExecute=yes RestrictNamespaces=yes RestrictRealtime=yes RestrictSUIDSGID=yes SystemCallArchitectures=native'
SHARE=/usr/share/git-throttle
# shellcheck source=tests/manual/debian-lib.sh
. ./debian-lib.sh

# takes_a_ticket URL: only the pool can say that the server is paused.
takes_a_ticket() {
    git ls-remote "$1" >/dev/null
    printf '%s.timeout = 0\n' refs hosting >/etc/git-throttle/conf.d/story.toml
    git-throttle pause --all >/dev/null
    says 'paused for maintenance' git ls-remote "$1"
    git-throttle resume >/dev/null
    rm /etc/git-throttle/conf.d/story.toml
}

state() {
    find /etc/ssh /etc/gitolite3 /etc/gitea /etc/nginx /etc/apache2 /etc/default /etc/tmpfiles.d /etc/systemd/system \
        /etc/group /etc/passwd -type f -exec cksum {} + | sort -k 3
}

restart_gitea() {
    systemctl daemon-reload
    systemctl restart forge
    await curl -fsS localhost:3000
}

set_up_servers() {
    for key in plain gitolite gitea; do ssh-keygen -q -t ed25519 -N '' -f ".ssh/$key"; done
    printf '%s\n' 'StrictHostKeyChecking no' 'LogLevel ERROR' 'Match user git' 'IdentityFile ~/.ssh/plain' \
        'Match user gitolite3' 'IdentityFile ~/.ssh/gitolite' 'Match user gitea' 'IdentityFile ~/.ssh/gitea' >.ssh/config
    make_work

    useradd -m -p '*' -s /bin/bash git
    install -D -o git .ssh/plain.pub /home/git/.ssh/authorized_keys
    runuser -u git -- git init -q --bare -b main /home/git/repo.git

    echo "gitolite3 gitolite3/adminkey string $(cat .ssh/gitolite.pub)" | debconf-set-selections
    dpkg-reconfigure -f noninteractive gitolite3 >/dev/null 2>&1
    [ -L /var/lib/gitolite3/.gitolite.rc ]

    git clone -q --bare work /srv/git/repo.git
    chown -R www-data: /srv/git
    a2enmod -q cgid >/dev/null
    for unit in apache2 fcgiwrap nginx; do
        mkdir /etc/systemd/system/$unit.service.d
        # shellcheck disable=SC2086 # one word for each option
        printf '%s\n' '[Service]' $HARDENING ProtectSystem=full >/etc/systemd/system/$unit.service.d/hardening.conf
    done
    systemctl daemon-reload
    systemctl restart apache2 fcgiwrap nginx

    install gitea /usr/local/bin
    useradd -r -m -d /var/lib/gitea -p '*' -s /bin/sh gitea
    install -d -o gitea /etc/gitea
    printf '%s\n' 'WORK_PATH = /var/lib/gitea' 'RUN_USER = gitea' '[server]' 'HTTP_ADDR = 127.0.0.1' 'OFFLINE_MODE = true' \
        '[database]' 'DB_TYPE = sqlite3' '[security]' 'INSTALL_LOCK = true' '[cron.update_checker]' 'ENABLED = false' >app.ini
    install -o gitea app.ini /etc/gitea
    su - gitea -c 'gitea -c /etc/gitea/app.ini migrate && gitea -c /etc/gitea/app.ini admin user create --username alice \
        --password secret-123 --email a@example.com --must-change-password=false' >/dev/null
    # Under a name that cannot be guessed.
    # shellcheck disable=SC2086 # one word for each option
    printf '%s\n' '[Service]' User=gitea 'ExecStart=/usr/local/bin/gitea web -c /etc/gitea/app.ini' $HARDENING ProtectSystem=strict \
        'ReadWritePaths=/var/lib/gitea /etc/gitea' ProcSubset=pid ProtectProc=invisible PrivateUsers=yes CapabilityBoundingSet= \
        UMask=0027 RemoveIPC=yes 'RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6' \
        'SystemCallFilter=~@resources @privileged @debug @keyring @memlock @mount @obsolete @setuid' 'SystemCallFilter=setrlimit prlimit64' \
        '[Install]' WantedBy=multi-user.target >/etc/systemd/system/forge.service
    systemctl -q enable --now forge
    await curl -fsS localhost:3000
    api user/keys "{\"title\":\"k\",\"key\":\"$(cat .ssh/gitea.pub)\"}"
    api user/repos '{"name":"repo","private":true}'
    for url in $SSH $GITOLITE $GITEA; do git -C work push -q "$url" main; done

    state >before
    dpkg -i first.deb >/dev/null
    git-throttle enable
}

# The kernel's own file says whether the quota holds.
keep_limits() {
    slice=user-$(id -u git).slice
    echo 'MaxStartups 10:30:60' >/etc/ssh/sshd_config.d/hardening.conf
    systemctl set-property "$slice" CPUQuota=50%
    protect ssh --no-cache
    grep -F "CPUQuota of $slice" said
    takes_a_ticket $SSH
    sshd -T | grep -i '^maxstartups 10:30:60'
    says '50000 100000' ssh git@localhost cat "/sys/fs/cgroup/user.slice/$slice/cpu.max"

    rm /etc/ssh/sshd_config.d/hardening.conf
    systemctl set-property "$slice" CPUQuota=
    protect ssh --no-cache
    systemctl set-property "$slice" CPUQuota=50%
    says "the CPUQuota of $slice has no effect" git-throttle doctor
    git-throttle disable ssh --yes >/dev/null
    says '50000 100000' ssh git@localhost cat "/sys/fs/cgroup/user.slice/$slice/cpu.max"
    systemctl set-property "$slice" CPUQuota=
}

protect_logins() {
    # On a busy server, the account always has a login.
    systemctl stop "user-$(id -u git).slice"
    ssh git@localhost 'touch in; while [ -e in ]; do sleep 1; done' &
    await test -e /home/git/in
    protect ssh --no-cache
    grep -F 'systemctl restart user@' said
    says 'CPU priorities do not work for ssh' git-throttle doctor
    systemctl restart "user@$(id -u git).service"
    says 'CPU priorities work for ssh' git-throttle doctor
    rm /home/git/in
    wait $!
    takes_a_ticket $SSH
    sshd -T | grep -i '^maxstartups 500'
    # Its connection is no scheduling group of its own, and root's still is.
    # shellcheck disable=SC2016 # for the login's shell
    weight='ls /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/cpu.weight'
    says 'No such file' ssh git@localhost "$weight"
    sh -c "$weight" >/dev/null
    protect gitolite
    takes_a_ticket $GITOLITE

    cp /home/git/.bashrc bashrc
    sed -i '1i PATH=/usr/bin:/bin' /home/git/.bashrc
    says 'ssh as git is not protected' git-throttle doctor --expect ssh
    cat bashrc >/home/git/.bashrc
}

protect_gitea() {
    protect gitea --cache
    takes_a_ticket $GITEA
    takes_a_ticket $GITEA_SSH
    is_well
    queues_and_is_cached $GITEA

    # Without our drop-in. With these options systemd leaves /run writable, but not the cache.
    drop_ins=/etc/systemd/system/forge.service.d
    mv $drop_ins opened
    restart_gitea
    says 'as gitea: cpu use cannot be read' git-throttle doctor
    mkdir $drop_ins
    printf '%s\n' '[Service]' ProcSubset=all ProtectProc=default >$drop_ins/override.conf
    restart_gitea
    says 'gitea as gitea is protected only in part' git-throttle doctor
    mv opened/* $drop_ins
    systemctl daemon-reload
    protect gitea
    rm $drop_ins/override.conf
    systemctl daemon-reload
}

protect_web_servers() {
    sed -i 's|^\tserver_name _;|&\n\tinclude /etc/nginx/snippets/git-throttle.conf;|' /etc/nginx/sites-available/default
    protect nginx
    takes_a_ticket $NGINX
    says 'Include /etc/apache2/git-throttle.conf' git-throttle enable apache --yes
    sed -i 's|^</VirtualHost>|Include /etc/apache2/git-throttle.conf\n&|; s|\*:80>|*:8080>|' /etc/apache2/sites-available/000-default.conf
    protect apache
    takes_a_ticket $APACHE
    for url in $NGINX $APACHE; do queues_and_is_cached "$url"; done
    is_well
    [ "$(grep -c 'CPU priorities work' said)" = 5 ]
}

run_units() {
    cp $SHARE/prometheus/git-throttle-metrics.* $SHARE/haproxy/git-throttle-health* $SHARE/shims/git-daemon.service /etc/systemd/system
    systemctl -q enable --now git-throttle-metrics.timer git-throttle-health.socket git-daemon
    await sh -c 'curl -s localhost:9100/metrics | grep "^git_throttle_pool_usable 1"'
    says '%' bash -c 'cat </dev/tcp/127.0.0.1/9419'
    grep -v 50% said
    runuser -u git -- git init -q --bare /tmp/public.git
    mv /tmp/public.git /srv/git
    touch /srv/git/public.git/git-daemon-export-ok
    takes_a_ticket git://localhost/public.git

    echo 'log = "/var/log/git-throttle/log.jsonl"' >/etc/git-throttle/conf.d/log.toml
    cp $SHARE/logrotate.conf /etc/logrotate.d/git-throttle
    for url in $SSH $NGINX $GITOLITE; do
        git ls-remote "$url" >/dev/null
        logrotate --force /etc/logrotate.d/git-throttle
    done
    grep -q admitted /var/log/git-throttle/log.jsonl.3
}

storm() {
    # Under emulation the storm takes minutes.
    printf '%s.timeout = "10m"\n' refs hosting >/etc/git-throttle/conf.d/story.toml
    rm -rf clones
    clients=''
    for url in $ALL; do
        for n in 1 2 3 4; do
            git clone -q -b main "$url" "clones/$(echo "$url $n" | cksum | tr -d ' ')" &
            clients="$clients $!"
        done
    done
    "$@"
    for client in $clients; do wait "$client"; done
    rm /etc/git-throttle/conf.d/story.toml
    [ "$(cat clones/*/numbers | wc -l)" = $((24 * 300000)) ]
    is_well
    git-throttle status | grep admitted
    [ -z "$(journalctl -q -u git-throttle-metrics.service -u 'git-throttle-health@*')" ] || fail 'the units write to the journal'
}

after_a_boot() {
    await curl -fsS localhost:3000
    is_well
    git-throttle enable
    [ "$(git-throttle enable | grep -c ' protected  ')" = 5 ]
    for url in $ALL; do takes_a_ticket "$url"; done
}

upgrade() {
    storm dpkg -i second.deb
    for url in $ALL; do takes_a_ticket "$url"; done
}

purge() {
    git-throttle disable gitolite >/dev/null
    says 'gitolite3  NOT protected' git-throttle enable
    takes_a_ticket $SSH

    systemctl -q disable --now git-throttle-metrics.timer git-throttle-health.socket git-daemon
    rm /etc/systemd/system/git-* /etc/logrotate.d/git-throttle /etc/git-throttle/conf.d/log.toml
    says 'take the line that includes' dpkg --purge git-throttle
    sed -i /git-throttle/d /etc/nginx/sites-available/default /etc/apache2/sites-available/000-default.conf
    sed -i 's|\*:8080>|*:80>|' /etc/apache2/sites-available/000-default.conf
    gitea=$(systemctl show --value -p MainPID forge)
    git-throttle disable --yes
    [ "$(systemctl show --value -p MainPID forge)" != "$gitea" ]
    dpkg --purge git-throttle >/dev/null
    [ ! -e /etc/git-throttle ]
    [ ! -e /var/cache/git-throttle ]
    state | diff before -
    await curl -fsS localhost:3000
    for url in $SSH $GITOLITE $GITEA $GITEA_SSH; do git ls-remote "$url" >/dev/null; done
    systemctl is-system-running
}

tell "$@"
