#include "contrib/tools/top/live.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>

#include <csignal>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/descriptor.h"
#include "contrib/tools/top/screen.h"

namespace openib::top {
namespace {

constexpr std::string_view kKeys = "o overview  p peers  w waits  e events  arrows scroll  q quit";

// The alternate screen, with no cursor, echo or wrapping, for as long as it lives.
class FullScreen {
public:
    FullScreen() {
        tcgetattr(STDIN_FILENO, &saved_);
        termios raw = saved_;
        raw.c_lflag &= ~(ICANON | ECHO);
        tcsetattr(STDIN_FILENO, TCSANOW, &raw);
        put("\033[?1049h\033[?25l\033[?7l");
    }
    FullScreen(const FullScreen&) = delete;
    FullScreen& operator=(const FullScreen&) = delete;
    ~FullScreen() {
        put("\033[?7h\033[?25h\033[?1049l");
        tcsetattr(STDIN_FILENO, TCSANOW, &saved_);
    }

    static void put(std::string_view text) {
        std::fwrite(text.data(), 1, text.size(), stdout);
        std::fflush(stdout);
    }

private:
    termios saved_{};
};

class LiveView {
public:
    void advance(Json report) { earlier_ = std::exchange(report_, std::move(report)); }

    void paint() {
        static const bool colour = std::getenv("NO_COLOR") == nullptr;
        winsize size{};
        if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row < 2) size = {24, 80, 0, 0};
        const std::vector<Line> lines = draw(report_, earlier_, view_, size.ws_col);
        page_ = size.ws_row - 1;
        top_ = std::clamp<ptrdiff_t>(top_, 0, std::max<ptrdiff_t>(std::ssize(lines) - page_, 0));
        const ptrdiff_t end = std::min(top_ + page_, std::ssize(lines));
        std::string text = "\033[H";
        for (ptrdiff_t at = top_; at < end; ++at) {
            const Line& line = lines[at];
            const char* style = line.style == Line::kHeading           ? "1"
                                : line.style == Line::kAlarm && colour ? "31"
                                                                       : "0";
            text += fmt::format("\033[2K\033[{}m{}\033[0m\r\n", style, line.text);
        }
        const std::string place = fmt::format("{}-{} of {}", top_ + 1, end, lines.size());
        text += fmt::format("\033[J\033[{};1H\033[7m{:<{}}\033[0m", size.ws_row,
                            fmt::format("{}  {}", kKeys, place), size.ws_col);
        FullScreen::put(text);
    }

    // False to leave. An arrow is ESC [ A or B, and a page key ESC [ 5 ~ or 6 ~.
    bool press(char key) {
        constexpr std::string_view kViewKeys = "opwe";
        if (const size_t view = kViewKeys.find(key); view != std::string_view::npos) {
            view_ = static_cast<View>(view);
            top_ = 0;
        }
        if (key == 'A' || key == 'k') --top_;
        if (key == 'B' || key == 'j') ++top_;
        if (key == '5' || key == 'b') top_ -= page_;
        if (key == '6' || key == ' ') top_ += page_;
        return key != 'q';
    }

private:
    Json report_;
    Json earlier_;
    View view_ = View::kOverview;
    ptrdiff_t top_ = 0;
    ptrdiff_t page_ = 1;
};

int catch_signals() {
    sigset_t signals;
    sigemptyset(&signals);
    for (const int signal : {SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGTSTP, SIGWINCH})
        sigaddset(&signals, signal);
    sigprocmask(SIG_BLOCK, &signals, nullptr);
    return signalfd(-1, &signals, SFD_CLOEXEC);
}

}  // namespace

void show_live(const std::function<Json()>& take_report, std::chrono::milliseconds interval) {
    const Descriptor signals(catch_signals(), "signalfd");
    std::optional<FullScreen> screen(std::in_place);
    LiveView view;
    for (Time due = Clock::now();;) {
        if (Clock::now() >= due) {
            view.advance(take_report());
            due = Clock::now() + interval;
        }
        view.paint();
        std::array<pollfd, 2> sources{{{STDIN_FILENO, POLLIN, 0}, {signals.fd(), POLLIN, 0}}};
        const auto left = std::chrono::ceil<std::chrono::milliseconds>(due - Clock::now());
        poll(sources.data(), sources.size(), std::max(static_cast<int>(left.count()), 0));
        if (sources[0].revents != 0) {
            std::array<char, 64> keys{};
            if (read(STDIN_FILENO, keys.data(), keys.size()) <= 0) return;
            if (!std::ranges::all_of(keys, [&](char key) { return view.press(key); })) return;
        }
        signalfd_siginfo signal{};
        if (sources[1].revents == 0 || read(signals.fd(), &signal, sizeof signal) < 0) continue;
        if (signal.ssi_signo == SIGTSTP) {
            screen.reset();
            raise(SIGSTOP);
            screen.emplace();
        } else if (signal.ssi_signo != SIGWINCH) {
            return;
        }
    }
}

}  // namespace openib::top
