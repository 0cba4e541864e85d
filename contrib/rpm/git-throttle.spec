# For contrib/release.sh, which gives the version and a folder with the package's files.

# The binary is stripped already, and may be for another architecture. The man pages are compressed already.
%global __os_install_post %{nil}
%global _build_id_links none

Name: git-throttle
Version: %{_version}
Release: 1
Summary: Keeps a git server responsive under a storm of clones
License: MIT
Requires: /usr/bin/git
AutoReqProv: no

%description
Stands in front of stock git, and queues clones and pushes when the machine is
busy. Installing it changes nothing about git: opt in with git-throttle enable.

%install
cp -a %{_files}/. %{buildroot}
mkdir %{buildroot}/etc/git-throttle/conf.d
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions
# The snippets are written for install.sh's default prefix.
find %{buildroot}/usr/share/git-throttle/shims %{buildroot}/usr/share/git-throttle/haproxy \
    %{buildroot}/usr/share/git-throttle/prometheus -type f \
    -exec sed -i -E 's,/usr/local/(bin|libexec)/git-throttle,/usr/\1/git-throttle,g' {} +

%post
/usr/bin/git-throttle install-shims /usr/libexec/git-throttle >/dev/null

%triggerin -- git-core, git
# A new git may have new helpers.
/usr/bin/git-throttle install-shims /usr/libexec/git-throttle >/dev/null

%preun
# During an upgrade the shims stay, since servers are using them.
if [ "$1" -eq 0 ]; then
    # This fails, and so stops the removal, while a server would break without the package.
    /usr/bin/git-throttle disable --for-uninstall || exit 1
    /usr/bin/git-throttle install-shims --remove /usr/libexec/git-throttle
fi

%files
%dir /etc/git-throttle
%dir /etc/git-throttle/conf.d
%config(noreplace) /etc/git-throttle/config.toml
/usr/bin/git-throttle
# The scripts above make and remove the shims.
%ghost /usr/libexec/git-throttle
/usr/share/bash-completion/completions/git-throttle
/usr/share/fish/vendor_completions.d/git-throttle.fish
/usr/share/git-throttle
/usr/share/zsh/site-functions/_git-throttle
%doc /usr/share/doc/git-throttle
%doc /usr/share/man/man1/git-throttle.1*
%doc /usr/share/man/man5/git-throttle.5*
