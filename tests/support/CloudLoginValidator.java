import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerExtensionsValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/**
 * A broker's OAUTHBEARER validator that imitates two hosted clusters, and verifies no signature.
 *
 * It accepts a presigned URL as Amazon MSK expects it, or any other token with Confluent Cloud's SASL extensions.
 */
public class CloudLoginValidator implements AuthenticateCallbackHandler {
    private record Token(String value, long lifetimeMs, String principalName, Set<String> scope, Long startTimeMs)
            implements OAuthBearerToken {}

    private static boolean isMskToken(String token) {
        if (token.contains(".")) {
            return false;
        }
        String url = new String(Base64.getUrlDecoder().decode(token), StandardCharsets.UTF_8);
        return url.startsWith("https://kafka.eu-west-1.amazonaws.com/?Action=kafka-cluster%3AConnect")
                && url.contains("X-Amz-Credential=DUMMYKEY")
                && url.contains("X-Amz-Signature=");
    }

    @Override
    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback login) {
                long expiresAtMs = System.currentTimeMillis() + 900_000;
                login.token(new Token(login.tokenValue(), expiresAtMs, "trimtab", Set.of(), null));
            } else if (callback instanceof OAuthBearerExtensionsValidatorCallback extensions
                    && !isMskToken(extensions.token().value())) {
                for (String name : List.of("logicalCluster", "identityPoolId")) {
                    if (!extensions.inputExtensions().map().containsKey(name)) {
                        extensions.error(name, "missing");
                    }
                }
            }
        }
    }

    @Override
    public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> entries) {}

    @Override
    public void close() {}
}
